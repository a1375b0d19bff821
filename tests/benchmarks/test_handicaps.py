"""Round trips with each of treepack's habits taken away, or given to the peers too.

It copies large arrays on several threads, pauses the collector, and keeps memory between calls.
"""

import gc
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest

import treepack
from benchmarks.peers import Codec, peers_for
from benchmarks.workloads import TARGETS, build
from support.memory import linux_only

FRESH_PROCESSES = 5


def round_trips(workload):
    def round_trip(codec):
        return codec.unpack(codec.pack(tree))

    tree = build(workload)
    codecs = {"treepack": Codec(treepack.pack, treepack.unpack), **peers_for(workload)}
    return {name: partial(round_trip, codec) for name, codec in codecs.items()}


@linux_only
@pytest.mark.parametrize("workload", ["vectors", "weights"])
def test_one_thread(race, request, workload):
    """The other workloads are too small to get a second."""
    cores = os.sched_getaffinity(0)
    request.addfinalizer(partial(os.sched_setaffinity, 0, cores))
    os.sched_setaffinity(0, {min(cores)})
    race(round_trips(workload))


@pytest.mark.parametrize("workload", TARGETS)
def test_collector_off(race, request, workload):
    request.addfinalizer(gc.enable)
    gc.disable()
    race(round_trips(workload))


def first_calls(workload, turn):
    """Each codec has its turn at going first, when the allocator has the least to reuse."""
    calls, seconds = round_trips(workload), {}
    names = list(calls)
    gc.collect()
    gc.freeze()
    for name in names[turn:] + names[:turn]:
        start = time.perf_counter()
        calls[name]()
        seconds[name] = time.perf_counter() - start
    return {name: seconds[name] for name in names}


@pytest.mark.parametrize("workload", TARGETS)
def test_first_call(race, workload):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as new:
        runs = [new.submit(first_calls, workload, turn).result() for turn in range(FRESH_PROCESSES)]
    seconds = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    race.compare(seconds, must=1 if workload == "message" else None)
