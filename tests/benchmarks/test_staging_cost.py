"""What staging costs the host, on the stand-in with its own work left out. No GPU is timed."""

import gc
import multiprocessing
import os
import statistics
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from operator import attrgetter

import treepack
from benchmarks.workloads import build


def measure():
    os.environ["TREEPACK_TEST_GPU"] = "standin"
    from gpu import STANDIN, device

    host = build("ragged")
    frame = treepack.pack(host)
    tree = device.to_device(host)
    device.assert_on_device(treepack.unpack(treepack.pack(tree), device="cuda"), host)
    STANDIN.queue = lambda *_, **__: None

    arrays = [array for field in tree for array in field]
    facts = attrgetter("data.ptr", "data.device_id", "dtype", "shape", "_c_contiguous")
    make = partial(device.cupy.ndarray, (9,), arrays[0].dtype, arrays[0].data)
    calls = {
        "pack NumPy": partial(treepack.pack, host),
        "pack CuPy": partial(treepack.pack, tree),
        "pack floor": lambda: all(map(facts, arrays)),
        "unpack NumPy": partial(treepack.unpack, frame),
        "unpack CuPy": partial(treepack.unpack, frame, device="cuda"),
        "unpack floor": lambda: [make() for _ in arrays],
    }
    gc.collect()
    gc.freeze()
    rounds = [
        [timeit.timeit(call, gc.enable, number=3) / 3 for call in calls.values()] for _ in range(15)
    ]
    return dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def test_host_cost_of_ragged(race):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        seconds = fresh.submit(measure).result()
    floors = {"pack": "reading CuPy's attributes", "unpack": "CuPy's constructor"}
    for call, floor in floors.items():
        numpy, cupy, least = (seconds[f"{call} {it}"] for it in ("NumPy", "CuPy", "floor"))
        race.note(f"{call}: {cupy * 1e3:.2f} ms for CuPy, {numpy * 1e3:.2f} ms for NumPy")
        race.figure(f"{call}, against NumPy", cupy / numpy, "x", at_most=4)
        race.figure(f"{floor} alone", least / numpy, "x")
