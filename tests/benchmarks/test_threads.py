"""Two threads beside one. It needs a free-threaded Python, and none of the peers."""

import gc
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from benchmarks.workloads import build
from support.memory import FREE_THREADED
from treepack import pack, unpack

TRIPS = 8
own = threading.local()


def make_tree():
    # Each packs a tree that it has made, as the workers of a pipeline do.
    own.tree = build("records")


def start_process():
    make_tree()
    gc.freeze()


def round_trips(count):
    for _ in range(count):
        unpack(pack(own.tree))


def on(pools):
    for future in [it.submit(round_trips, TRIPS // len(pools)) for it in pools]:
        future.result()


@pytest.mark.skipif(not FREE_THREADED, reason="there is a GIL")
def test_two_threads(race):
    spawn = multiprocessing.get_context("spawn")
    threads = [ThreadPoolExecutor(1, initializer=make_tree) for _ in range(2)]
    # Processes share nothing, so they show what the machine's second core is worth.
    processes = [ProcessPoolExecutor(1, spawn, start_process) for _ in range(2)]
    with ExitStack() as stack:
        for pool in threads + processes:
            stack.enter_context(pool).submit(int).result()
        calls = {
            "two threads": lambda: on(threads),
            "one thread": lambda: on(threads[:1]),
            "two processes": lambda: on(processes),
            "one process": lambda: on(processes[:1]),
        }
        seconds = race.time(calls, items=TRIPS, rounds=21)
    race.compare({name: seconds[name] for name in ("two threads", "one thread")}, must=1.7)
    race.compare({name: seconds[name] for name in ("two processes", "one process")})
