"""Files beside safetensors, what opening a large one costs, and checksums and compression."""

import collections
import ctypes
import io
import multiprocessing
import os
import pickle
import statistics
import time
from functools import partial

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import treepack
from benchmarks.workloads import build
from support.memory import MB, linux_only, peak_growth

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    for path in tmp_path.iterdir():
        path.unlink()


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def read_every_byte(tree):
    return [np.asarray(array).reshape(-1).view(np.uint32).max() for array in tree.values()]


def test_save_weights(race, folder):
    tree = build("weights")

    def save_file():
        safetensors.numpy.save_file(tree, folder / "weights.safetensors")
        sync(folder / "weights.safetensors")
        sync(folder)

    ours = partial(treepack.save, tree, folder / "weights.tpk")
    race({"treepack": ours, "safetensors + fsync": save_file}, must=1, rounds=15)


@pytest.fixture
def weights(folder):
    """The paths of `weights` as each library stores it. All are in the page cache."""
    tree = build("weights")
    tensors = {name: torch.from_numpy(array) for name, array in tree.items()}
    paths = {name: folder / name for name in ("arrays", "tensors", "safetensors", "torch")}
    treepack.save(tree, paths["arrays"])
    treepack.save(tensors, paths["tensors"])
    safetensors.numpy.save_file(tree, paths["safetensors"])
    torch.save(tensors, paths["torch"])
    os.sync()
    assert read_every_byte(treepack.load(paths["tensors"])) == read_every_byte(tree)
    return paths


def loaders(paths):
    """Each has read every byte when it returns. Only treepack has checked them."""
    return {
        "treepack": partial(treepack.load, paths["arrays"]),
        "safetensors.numpy": partial(safetensors.numpy.load_file, paths["safetensors"]),
        "torch.load": partial(torch.load, paths["torch"]),
    }


def time_loads(paths, memory):
    """Each load is in a fork of a process that has only imported the libraries."""

    def seconds_of(load):
        if memory == "reused":
            # malloc then keeps the pages of a freed tree, as it sometimes does by itself.
            ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
            load()
        else:
            # A virtual machine's host takes back pages that lie free for a second.
            np.ones(paths["arrays"].stat().st_size, np.uint8)
        start, _tree = time.perf_counter(), load()
        return time.perf_counter() - start

    seconds = collections.defaultdict(list)
    for name, load in [*loaders(paths).items()] * 15:
        reader, writer = multiprocessing.Pipe(duplex=False)
        if (child := os.fork()) == 0:
            writer.send(seconds_of(load))
            os._exit(0)
        writer.close()
        seconds[name].append(reader.recv())
        os.waitpid(child, 0)
    return {name: statistics.median(times) for name, times in seconds.items()}


@linux_only
@pytest.mark.parametrize("memory", ["new", "reused"])
def test_load_weights(race, weights, memory):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        race.compare(pool.apply(time_loads, [weights, memory]), must=3)


@linux_only
def test_load_weights_memory(race, weights):
    growth = peak_growth(loaders(weights)["treepack"], huge_pages=True)
    ratio = round(growth / weights["arrays"].stat().st_size, 2)
    race.figure("peak memory over the file's size", ratio, "x", at_most=1)


@pytest.mark.parametrize("then", [len, read_every_byte], ids=["alone", "and_read_every_byte"])
def test_map_weights(race, weights, then):
    calls = {
        "treepack": lambda: then(treepack.load(weights["tensors"], mmap=True)),
        "safetensors.torch": lambda: then(safetensors.torch.load_file(weights["safetensors"])),
        "torch.load(mmap=True)": lambda: then(torch.load(weights["torch"], mmap=True)),
    }
    race(calls, must=1)


@linux_only
def test_one_record_of_a_2_gb_file(race, folder):
    rng, path = np.random.default_rng(0), folder / "records.tpk"
    tokens = rng.integers(30_000, size=1 << 20, dtype=np.int32)
    spans = rng.integers([0, 256], [1_000_000, 1800], size=(500_000, 2)).tolist()
    records = [
        {"id": i, "text": f"document {i}", "score": i / 7, "tokens": tokens[at : at + length]}
        for i, (at, length) in enumerate(spans)
    ]
    treepack.save(records, path)
    assert path.stat().st_size > 2 * 10**9
    assert np.array_equal(treepack.view(path)[-1]["tokens"], records[-1]["tokens"])
    del records
    # Warm the cache.
    np.memmap(path, mode="r")[::4096].sum()

    def open_and_read_one():
        return treepack.view(path)[int(rng.integers(len(spans)))].unpack()["tokens"].sum()

    (seconds,) = race.time({"treepack": open_and_read_one}).values()
    race.figure("open, read one of 500,000 and close", seconds * 1e3, " ms", at_most=1)
    race.figure("peak memory", peak_growth(open_and_read_one) / MB, " MB", at_most=20)


def test_checksum_on_weights(race):
    pack = partial(treepack.pack, build("weights"))
    checked, plain = race.time({"checksum": partial(pack, checksum=True), "plain": pack}).values()
    race.figure("a checksum adds to pack", (checked / plain - 1) * 100, "%", at_most=50)


@pytest.mark.parametrize("workload", ["ragged", "plain", "weights"])
def test_compression_round_trip(race, workload):
    tree = build(workload)
    packs = {
        str(name): partial(treepack.pack, tree, compress=name) for name in (None, "lz4", "zstd")
    }
    seconds = race.time({name: lambda p=p: treepack.unpack(p()) for name, p in packs.items()})
    for name, pack in packs.items():
        race.note(f"compress={name:<6}{seconds[name] * 1e3:>9.2f} ms{len(pack()) / MB:>9.2f} MB")


@pytest.mark.parametrize("workload", ["message", "records"])
def test_stream_round_trip(race, workload):
    tree = build(workload)

    def through(write, read):
        file = io.BytesIO()
        write(tree, file)
        file.seek(0)
        return read(file)

    ours = partial(through, treepack.write, treepack.read)
    race(
        {
            "treepack": ours,
            "pickle": partial(through, partial(pickle.dump, protocol=5), pickle.load),
        }
    )
