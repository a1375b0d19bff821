"""Datasets beside LMDB, Hugging Face's datasets and ArrayRecord, and what their size costs."""

import collections
import itertools
import shutil
import statistics
import time
from functools import partial

import numpy as np
import pytest

import treepack
from benchmarks import stores
from benchmarks.stores import (
    ArrayRecord,
    HuggingFace,
    HuggingFaceArrow,
    HuggingFaceLists,
    Lmdb,
    Treepack,
)
from support.memory import MB, linux_only, peak_growth
from treepack.dataset import _writer

pytestmark = linux_only

WRITERS = Treepack, Lmdb, HuggingFace, ArrayRecord
READERS = *WRITERS, HuggingFaceLists
# Far more than the processor's caches hold, and than a cold round brings in.
COUNTS = {"records": 300_000, "text": 600_000}
WRITTEN, SCANNED, READ = 20_000, 10_000, 64
COLD_READS, COLD_ROUNDS = 200, 9


class Stored:
    def __init__(self, workload, root):
        self.samples, self.root = getattr(stores, workload)(COUNTS[workload]), root
        for store in WRITERS:
            store.write(self.folder(store), self.samples)
        self.count, self.samples = len(self.samples), self.samples[:WRITTEN]
        self.random = np.random.default_rng(0)

    def folder(self, store):
        return self.root / store.write.__qualname__

    def draws(self, size):
        """Batches of indices without end, so that no store finds its last ones in a cache."""
        return itertools.cycle(self.random.integers(self.count, size=(2000, size)).tolist())


@pytest.fixture(scope="module", params=COUNTS)
def stored(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    yield Stored(request.param, root)
    shutil.rmtree(root)


@pytest.fixture
def warm(stored, request):
    """Opens a store with every page in memory and in its map, as after one epoch."""

    def open_store(store, at_random=True):
        for path in stored.folder(store).iterdir():
            path.read_bytes()
        opened = store(stored.folder(store), at_random)
        request.addfinalizer(opened.close)
        if store in (Treepack, Lmdb):
            drain(map(opened.get, range(stored.count)))
        if store is not HuggingFaceArrow:
            assert opened.get(777)["id"] == 777
        return opened

    return open_store


def drain(samples):
    collections.deque(samples, 0)


def cold(store, folder, indices, how):
    """Seconds for each sample, with the store open and its files out of the page cache."""
    opened = store(folder)
    stores.evict(folder)
    start = time.perf_counter()
    drain(map(opened.get, indices) if how == "samples" else [opened.take(indices)])
    seconds = time.perf_counter() - start
    opened.close()
    return seconds / len(indices)


def test_dataset_writing(race, stored, tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())
    calls = {it.name: lambda it=it: it.write(next(folders), stored.samples) for it in WRITERS}
    race(calls, must=2, items=WRITTEN)
    shutil.rmtree(tmp_path)
    for store in WRITERS:
        size = sum(path.stat().st_size for path in stored.folder(store).iterdir())
        race.note(f"{store.name:<28}{size / stored.count:>7.0f} bytes a sample")


def test_dataset_random_samples_warm(race, stored, warm):
    def reads(get, draws):
        drain(map(get, next(draws)))

    calls = {it.name: partial(reads, warm(it).get, stored.draws(READ)) for it in READERS}
    race(calls, must=2, items=READ)


def test_dataset_random_batches_warm(race, stored, warm):
    def batch(take, draws):
        return take(next(draws))

    readers = *READERS, HuggingFaceArrow
    seconds = race.time(
        {it.name: partial(batch, warm(it).take, stored.draws(256)) for it in readers}
    )
    race.figure(f"speed-up on {Lmdb.name}", seconds.pop(Lmdb.name) / seconds["treepack"], "x", 10)
    race.compare(seconds, must=1.5)


def test_dataset_scanning(race, stored, warm):
    def scan(opened):
        drain(itertools.islice(opened.scan(), SCANNED))

    calls = {it.name: partial(scan, warm(it, at_random=False)) for it in READERS}
    race(calls, must=3, items=SCANNED)


@pytest.mark.parametrize("how", ["samples", "batches"])
def test_dataset_random_cold(race, stored, how):
    seconds, draws = collections.defaultdict(list), stored.draws(COLD_READS)
    for _, store in itertools.product(range(COLD_ROUNDS), READERS):
        seconds[store.name].append(cold(store, stored.folder(store), next(draws), how))
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    race.compare(medians, must=0.8 if how == "samples" else None)


def test_dataset_group_sizes(race, tmp_path, monkeypatch):
    samples, random, sizes = stores.records(300_000), np.random.default_rng(0), (8, 16, 32, 64, 128)
    figures = collections.defaultdict(list)
    for size in sizes * 3:
        monkeypatch.setattr(_writer, "_GROUP_BYTES", size << 10)
        folder, start = tmp_path / str(size), time.perf_counter()
        Treepack.write(folder, samples)
        figures[size, "write"].append((time.perf_counter() - start) / len(samples))
        start = time.perf_counter()
        drain(treepack.Dataset(folder))
        figures[size, "scan"].append((time.perf_counter() - start) / len(samples))
    for _, size, how in itertools.product(range(COLD_ROUNDS), sizes, ["samples", "batches"]):
        indices = random.integers(len(samples), size=COLD_READS).tolist()
        figures[size, f"cold {how}"].append(cold(Treepack, tmp_path / str(size), indices, how))
    for size in sizes:
        own = {work: statistics.median(it) for (of, work), it in figures.items() if of == size}
        race.note(
            f"{size:>3} KiB: " + ", ".join(f"{work} {it * 1e6:.2f} us" for work, it in own.items())
        )
    shutil.rmtree(tmp_path)


def test_dataset_of_ten_times_the_samples(race, tmp_path):
    samples, calls, random = stores.text(10_000), {}, np.random.default_rng(0)

    def open_and_read_one(folder):
        data = treepack.Dataset(folder)
        return data[random.integers(len(data))]

    for count in 1_000_000, 10_000_000:
        folder, many = tmp_path / str(count), itertools.islice(itertools.cycle(samples), count)
        growth = peak_growth(partial(Treepack.write, folder, many))
        race.figure(f"writer's peak memory, {count:,} samples", growth / MB, " MB", at_most=5)
        calls[f"{count:,} samples"] = partial(open_and_read_one, folder)
    few, many = race.time(calls).values()
    race.note(
        f"open and read one: {few * 1e6:.0f} us of 1,000,000, {many * 1e6:.0f} us of 10,000,000"
    )
    race.figure("cost at ten times the samples", many / few, "x", at_most=1.25)
    shutil.rmtree(tmp_path)


def test_dataset_costs_are_linear(race, tmp_path):
    def write_parts(count):
        folder, start = tmp_path / f"{count} parts", time.perf_counter()
        for number in range(count):
            with treepack.Writer(folder, f"part-{number}", parts=count) as writer:
                writer.append(number)
        assert len(treepack.Dataset(folder)) == count
        return (time.perf_counter() - start) / count

    def take_of(width):
        rows = ({f"field {it}": row + it for it in range(width)} for row in range(256))
        Treepack.write(folder := tmp_path / f"{width} fields", rows)
        return partial(treepack.Dataset(folder).take, np.random.default_rng(0).permutation(256))

    few, many = write_parts(400), write_parts(4000)
    race.note(f"a part: {few * 1e3:.2f} ms among 400, {many * 1e3:.2f} ms among 4,000")
    race.figure("cost of a part at ten times the parts", many / few, "x", at_most=1.5)
    narrow, wide = race.time({"785": take_of(785), "7,850": take_of(7850)}).values()
    race.note(f"take of 256: {narrow * 1e3:.1f} ms of 785 fields, {wide * 1e3:.0f} ms of 7,850")
    race.figure("cost of a field at ten times the fields", wide / narrow / 10, "x", at_most=1.5)
    shutil.rmtree(tmp_path)


def test_sampler(race, tmp_path):
    """One of eight ranks goes through an epoch of a thousand shards."""
    from treepack.torch import Sampler

    with treepack.Writer(tmp_path) as writer:
        writer.extend(range(100_000))
    data = treepack.Dataset(treepack.Dataset(tmp_path).shards * 1000)
    start = time.perf_counter()
    growth = peak_growth(lambda: sum(Sampler(data, rank=3, world_size=8)))
    seconds = time.perf_counter() - start
    race.figure("memory for 100 million samples", growth / MB, " MB", at_most=50)
    race.figure("time for each index", seconds / (len(data) / 8) * 1e6, " us")
