"""What staging costs the host, on the stand-in with its own work left out. No GPU is timed.

The targets are against copying the same arrays one by one, which builds no frame. The other peer
also does what a program must to send them: it uses msgpack-numpy.
"""

import gc
import itertools
import multiprocessing
import os
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import msgpack
import msgpack_numpy
import numpy as np
import pytest

import treepack
import treepack.cuda
from benchmarks.workloads import build

ROUNDS, TURN_SECONDS = 7, 0.05
each_library = pytest.mark.parametrize("library", ["cupy", "torch"])


def on_the_standin(function, *arguments):
    """The stand-in must be loaded before CuPy and torch are, so it gets a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


def start(library):
    """The stand-in's controls, and the library's calls: from NumPy, to the device, to the host."""
    os.environ["TREEPACK_TEST_GPU"] = "standin"
    from gpu import STANDIN

    STANDIN.set("skips work", 1)
    if library == "cupy":
        import cupy

        return STANDIN, np.asarray, cupy.asarray, cupy.ndarray.get
    import torch

    from gpu.standin import torch_kernels

    # No kernel runs here, and their twins would add Python code to each of torch's copies.
    torch_kernels.uninstall()
    return STANDIN, torch.from_numpy, torch.Tensor.cuda, torch.Tensor.cpu


def mapped(function, tree):
    if isinstance(tree, dict):
        return {key: mapped(function, value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [mapped(function, item) for item in tree]
    return function(tree) if hasattr(tree, "shape") else tree


def host_seconds(standin, calls):
    """The median CPU time of each call, less the time inside the stand-in's driver."""

    def turn(call, repeats):
        # As in the harness, a turn starts with a call that is not timed.
        call()
        own, start = standin.own_seconds, time.thread_time()
        for _ in itertools.repeat(None, repeats):
            call()
        return (time.thread_time() - start - (standin.own_seconds - own)) / repeats

    gc.collect()
    gc.freeze()
    repeats = {name: max(1, int(TURN_SECONDS / turn(call, 1))) for name, call in calls.items()}
    rounds = [[turn(calls[name], repeats[name]) for name in calls] for _ in range(ROUNDS)]
    return dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def time_both_ways(library, workload):
    standin, from_numpy, up, down = start(library)

    def encode(array):
        return msgpack_numpy.encode(np.asarray(down(array)))

    def decode(fields):
        return up(from_numpy(msgpack_numpy.decode(fields))) if b"nd" in fields else fields

    # torch warns that msgpack-numpy's arrays are read-only.
    warnings.simplefilter("ignore", UserWarning)
    document = msgpack_numpy.packb(build(workload))
    host, on_host, on_device = mapped(from_numpy, build(workload)), [], []
    tree, frame = mapped(up, host), treepack.pack(host)
    mapped(on_host.append, host)
    mapped(on_device.append, tree)
    packing = {
        "treepack": partial(treepack.pack, tree),
        "array by array": lambda: list(map(down, on_device)),
        "the same + msgpack-numpy": partial(msgpack.packb, tree, default=encode),
    }
    unpacking = {
        "treepack": partial(treepack.unpack, frame, device="cuda"),
        "array by array": lambda: list(map(up, on_host)),
        "the same + msgpack-numpy": partial(msgpack.unpackb, document, object_hook=decode),
    }
    return host_seconds(standin, packing), host_seconds(standin, unpacking)


@each_library
@pytest.mark.parametrize("workload", ["ragged", "message"])
def test_host_cost(race, library, workload):
    # The libraries' own constructors are most of what unpacking `ragged` costs.
    musts = {"ragged": (8, None), "message": (1, 1)}[workload]
    results = on_the_standin(time_both_ways, library, workload)
    for call, seconds, must in zip(["pack", "unpack"], results, musts, strict=True):
        race.note(call)
        race.compare(seconds, must=must)


def time_strided(library):
    standin, from_numpy, up, down = start(library)
    tree = [grid[:, ::2] for grid in up(from_numpy(np.zeros((20_000, 8, 8), np.float32)))]
    calls = {
        "treepack": partial(treepack.pack, tree),
        "array by array": lambda: list(map(down, tree)),
    }
    seconds, before = host_seconds(standin, calls), standin.counts
    treepack.pack(tree)
    return seconds, (standin.counts - before)["launches"]


@each_library
def test_host_cost_of_small_strided_arrays(race, library):
    seconds, launches = on_the_standin(time_strided, library)
    race.compare(seconds, must=3)
    race.figure("launches", launches, at_most=4)


def measure_scratch(library, call):
    standin, from_numpy, up, _ = start(library)
    tree = list(up(from_numpy(np.zeros((5000, 60_000), np.uint8))))
    before = standin.level("device bytes")
    standin.reset_peak()
    treepack.pack(tree) if call == "pack" else treepack.cuda.pack_async(tree).result()
    return standin.level("peak device bytes") - before


@each_library
def test_device_scratch_for_5000_arrays_of_60_kb(race, library):
    for call in "pack", "pack_async":
        race.figure(call, on_the_standin(measure_scratch, library, call) / 1e6, " MB", at_most=64)
