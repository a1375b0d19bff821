"""Under any limit on memory, a call gives its result or `MemoryError`. The process goes on."""

import gc
import os
import sys
import tempfile
import traceback

import psutil
import pytest

import treepack
from support.large_trees import LARGE_TREES
from support.memory import FREE_THREADED, MB, linux_only
from support.programs import run_function

# More makes a longer and finer sweep.
STEPS = int(os.environ.get("TREEPACK_MEMORY_STEPS", "4"))
SIZE = 50_000 * min(STEPS, 8)


def calls(tree, folder):
    frame, small = treepack.pack(tree), treepack.pack(tree, compress="zstd")
    yield "pack", lambda: treepack.pack(tree)
    yield "unpack", lambda: treepack.unpack(frame)
    yield "save", lambda: treepack.save(tree, f"{folder}/tree.tpk", compress="zstd")
    yield "inflate", lambda: treepack.unpack(small, copy=True)
    if STEPS > 4:
        yield "lz4", lambda: treepack.pack_parts(tree, compress="lz4", checksum=True)
        yield "share", lambda: treepack.share([tree])[0]
        yield "verify", lambda: treepack.view(treepack.pack([tree])).verify()
    if type(tree) is list:
        yield "view", lambda: treepack.view(frame)[::-1].unpack()


def under_limit(call, room):
    """In a forked child: 0 if the call returned, 3 if it ran out."""
    import resource

    limits, status = resource.getrlimit(resource.RLIMIT_AS), 1
    try:
        resource.setrlimit(
            resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room, limits[1])
        )
        try:
            call()
            status = 0
        except MemoryError:
            status = 3
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        assert treepack.unpack(treepack.pack({"still": [1]}, compress="zstd")) == {"still": [1]}
    except BaseException:
        status = 1
        traceback.print_exc()
    finally:
        os._exit(status)


def sweep(name):
    # Without the GIL the collector needs memory too, and complains.
    if FREE_THREADED:
        gc.disable()
    tree, statuses = LARGE_TREES[name](SIZE), set()
    with tempfile.TemporaryDirectory() as folder:
        for what, call in calls(tree, folder):
            for step in range(STEPS):
                room = int(150 * SIZE * (step / STEPS) ** 2)
                if not (child := os.fork()):
                    # What the heap has spare would hide the limit.
                    _held = take_spare_memory()
                    under_limit(call, room)
                status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
                if status not in (0, 3):
                    print(f"{what} with {room / MB:.1f} MB ended with {status}", file=sys.stderr)
                statuses.add(status)
    assert 3 in statuses, "no limit was reached"


def take_spare_memory():
    process, held = psutil.Process(), []
    before = process.memory_info().vms
    while process.memory_info().vms == before:
        held += [bytearray(60_000) for _ in range(10)]
    return held


@linux_only
@pytest.mark.parametrize("name", LARGE_TREES)
def test_every_limit(name, monkeypatch):
    # A thread's heap is address space that is taken already, and would be spare too.
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    monkeypatch.setenv("MIMALLOC_ARENA_RESERVE", "0")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    run_function(sweep, name)
