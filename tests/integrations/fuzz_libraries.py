"""Mutates the golden frames of other libraries' types, and uses whatever `unpack` makes of them.

In tests/: `python -m integrations.fuzz_libraries SECONDS SEED`. The last frame tried is left in the
temporary folder if the process ends early.
"""

import collections
import contextlib
import faulthandler
import logging
import random
import sys
import tempfile
import time
import warnings
from pathlib import Path

import treepack
from format.caps import time_cap
from format.mutate import Seed, mutate
from golden.library_cases import LIBRARY_CASES

# Each follows the indices that the frame gave.
USES = "toarray", "to_dense", "to_pylist", "to_dicts", "to_list", "tobytes", "to_dict", "unbind"


def use(value):
    sizes = () if getattr(value, "is_nested", False) is True else getattr(value, "shape", ())
    if not any(isinstance(size, int) and size > 10_000 for size in sizes):
        for name in USES:
            with contextlib.suppress(Exception):
                getattr(value, name)()


def main(seconds, seed, runs=sys.maxsize):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    parts = [part for case in LIBRARY_CASES for part in case.expected().values()]
    as_states = collections.defaultdict(lambda: lambda state: state)
    pool = [Seed(treepack.pack(part), as_states) for part in parts]
    generator, deadline, counts = random.Random(seed), time.monotonic() + seconds, [0, 0]
    latest = Path(tempfile.gettempdir(), f"treepack-fuzz-{seed}.tpk")
    while time.monotonic() < deadline and sum(counts) < runs:
        latest.write_bytes(frame := mutate(pool, generator))
        with time_cap(20):
            try:
                use(treepack.unpack(frame, trusted=True, max_size=1 << 20))
                counts[0] += 1
            except treepack.UnpackError:
                counts[1] += 1
    latest.unlink()
    print("{} read, {} refused".format(*counts))


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
