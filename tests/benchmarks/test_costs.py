"""What the codec costs beside a plain copy, and how that grows with the tree."""

import gc
import os
import signal
import statistics
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest

import treepack
from benchmarks.workloads import MAIN, build
from support.large_trees import LARGE_TREES
from support.memory import MB, linux_only, peak_growth


def round_trip(tree):
    return treepack.unpack(treepack.pack(tree))


def test_import(race, tmp_path):
    script = (
        "import time, numpy as np; start = time.perf_counter(); import treepack; "
        "imported = time.perf_counter(); treepack.unpack(treepack.pack({'ids': np.ones(3)})); "
        "print(imported - start, time.perf_counter() - start)"
    )
    # The first run caches the bytecode, as installing the package does.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(tmp_path)}
    runs = [subprocess.check_output([sys.executable, "-c", script], env=env) for _ in range(12)]
    columns = zip(*(map(float, run.split()) for run in runs[1:]), strict=True)
    alone, with_round_trip = map(statistics.median, columns)
    race.figure("import after NumPy", alone * 1e3, " ms", at_most=20)
    race.figure("with a first round trip", with_round_trip * 1e3, " ms", at_most=20)


def test_pack_into_reused_buffer(race):
    tree = build("weights")
    source = np.frombuffer(treepack.pack(tree), np.uint8)
    buffer = np.empty_like(source)
    calls = {
        "treepack": partial(treepack.pack_into, tree, buffer),
        "np.copyto": partial(np.copyto, buffer, source),
    }
    race(calls, must=1)


def test_view_one_record(race):
    def middle_record(scale):
        frame, index = treepack.pack(build("records", scale=scale)), 2048 * scale
        assert treepack.view(frame)[index].unpack()["id"] == index
        return lambda: treepack.view(frame)[index].unpack()

    small, large = race.time({"4,096": middle_record(1), "40,960": middle_record(10)}).values()
    race.figure("one of 4,096 records", small * 1e6, " us", at_most=100)
    race.figure("at ten times the size", large / small, "x", at_most=2)


@linux_only
def test_memory_on_weights(race):
    tree = build("weights")
    frame = treepack.pack(tree)
    packing = peak_growth(partial(treepack.pack, tree), huge_pages=True)
    race.figure("peak of pack against the frame", packing / len(frame), "x", at_most=1.05)
    unpacking = peak_growth(partial(treepack.unpack, frame))
    race.figure("peak of unpack", unpacking / MB, " MB", at_most=1)


@linux_only
@pytest.mark.parametrize("workload", [make.__name__ for make in MAIN])
def test_ten_times_the_items(race, workload):
    trips = {f"x{n}": partial(round_trip, build(workload, scale=n)) for n in (1, 10)}
    small, large = race.time(trips).values()
    race.figure("time for each item", large / 10 / small, "x", at_most=1.5)
    # Ten small results are held, or they would fit in the room that CPython's allocator has spare.
    small = peak_growth(lambda: [trips["x1"]() for _ in range(10)])
    large = peak_growth(trips["x10"])
    # Below this, pages are too coarse a measure.
    if small > 10 * MB:
        race.figure("memory for each item", large / small, "x", at_most=1.5)


@pytest.mark.timeout(method="thread")
@pytest.mark.parametrize("name", ["records", "strings", "one dict", "mixed", "arrays", "weights"])
def test_longest_wait_for_a_signal_handler(race, name, tmp_path):
    tree = [np.ones(10**8) for _ in range(3)] if name == "weights" else LARGE_TREES[name](3_000_000)
    frame = treepack.pack(tree)
    calls = {
        "pack": lambda: treepack.pack(tree),
        "unpack": lambda: treepack.unpack(frame, copy=name == "weights"),
        "save": lambda: treepack.save(tree, tmp_path / "tree.tpk"),
    }
    previous = signal.signal(signal.SIGALRM, lambda *_: beats.append(time.perf_counter()))
    gc.collect()
    gc.disable()
    try:
        for what, call in calls.items():
            beats = [time.perf_counter()]
            signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
            result = call()
            signal.setitimer(signal.ITIMER_REAL, 0)
            waits = np.diff([*beats, time.perf_counter()])
            del result
            race.figure(f"{what}, of {waits.sum():.1f} s", waits.max(), " s", at_most=0.15)
    finally:
        gc.enable()
        signal.signal(signal.SIGALRM, previous)
    (tmp_path / "tree.tpk").unlink()
