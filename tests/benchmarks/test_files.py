"""Files beside safetensors, what opening a large one costs, and checksums and compression."""

import io
import os
import pickle
from functools import partial

import numpy as np
import pytest
import safetensors.numpy

import treepack
from benchmarks.workloads import build
from support.memory import MB, linux_only, peak_growth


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
    return [array.reshape(-1).view(np.uint32).max() for array in tree.values()]


def test_save_weights(race, folder):
    tree = build("weights")

    def save_file():
        safetensors.numpy.save_file(tree, folder / "weights.safetensors")
        sync(folder / "weights.safetensors")
        sync(folder)

    ours = partial(treepack.save, tree, folder / "weights.tpk")
    race({"treepack": ours, "safetensors + fsync": save_file}, must=1, rounds=15)


def test_load_weights_and_read_every_byte(race, folder):
    tree, ours, theirs = build("weights"), folder / "weights.tpk", folder / "weights.safetensors"
    treepack.save(tree, ours)
    safetensors.numpy.save_file(tree, theirs)
    assert read_every_byte(treepack.load(ours)) == read_every_byte(tree)
    calls = {
        "treepack, and reading": lambda: read_every_byte(treepack.load(ours)),
        # It has read every byte when it returns.
        "safetensors load_file": partial(safetensors.numpy.load_file, theirs),
    }
    race(calls, must=2)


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
