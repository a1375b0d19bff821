"""Writes the fuzzer's seeds as inputs for libFuzzer's `frame` and `structure` targets.

In tests/: `python -m format.corpus ../fuzz/corpus`.
"""

import sys
from pathlib import Path

from format.craft import Craft
from format.fuzz import seeds
from format.mutate import write_seed


def write_corpus(corpus):
    for number, seed in enumerate(seeds()):
        craft = Craft(seed.data)
        root = write_seed(craft, seed)
        distance = 48 + len(craft.structure) - root.position
        if len(craft.structure) + len(craft.data) > 4000 or distance > 255:
            continue
        frame = craft.short_frame(root) if number % 4 else craft.frame(root, legend=True)
        for target, content in ("frame", frame), ("structure", craft.structure + bytes([distance])):
            (corpus / target).mkdir(parents=True, exist_ok=True)
            (corpus / target / f"seed-{number}").write_bytes(content)


if __name__ == "__main__":
    write_corpus(Path(sys.argv[1]))
