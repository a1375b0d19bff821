"""Two threads beside one. It needs a free-threaded Python, and none of the peers."""

import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.workloads import build
from treepack import pack, unpack

TRIPS = 8


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="there is a GIL")
def test_two_threads(race):
    def round_trips(tree, count):
        for _ in range(count):
            unpack(pack(tree))

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        # Each packs a tree that it has made, as the workers of a pipeline do.
        trees = {pool: pool.submit(build, "records").result() for pool in (first, second)}

        def on(*pools):
            for future in [it.submit(round_trips, trees[it], TRIPS // len(pools)) for it in pools]:
                future.result()

        calls = {"two threads": lambda: on(first, second), "one thread": lambda: on(first)}
        race(calls, must=1.7, items=TRIPS, rounds=21)
