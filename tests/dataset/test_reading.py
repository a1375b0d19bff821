"""With the default settings, a read gives the samples that were stored, or an error."""

import collections
import decimal
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import treepack
from dataset.samples import assert_holds, sample, write
from support.compare import assert_same
from support.memory import MB, linux_only, not_on_windows, peak_growth
from support.programs import run_function
from treepack import Dataset, UnpackError, Writer

READS = {
    "index": lambda data: data[len(data) - 1],
    "indices": lambda data: data.__getitems__([len(data) - 1]),
    "take": lambda data: data.take([len(data) - 1]),
    "take of a column": lambda data: data.take([len(data) - 1], ["tokens"]),
    "column": lambda data: data.column("tokens"),
    "iteration": list,
}


def stored(folder, samples):
    with Writer(folder) as writer:
        writer.extend(samples)
    return Dataset(folder)


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("source", ["folder", "list.tpk"])
def test_a_flipped_bit_in_a_large_group(tmp_path, read, source):
    samples = [{"id": it, "tokens": np.zeros(300_000, np.uint8)} for it in range(2)]
    treepack.save(samples, tmp_path / "list.tpk")
    stored(tmp_path / "folder", samples)
    (path,) = Dataset(tmp_path / source).shards
    with open(path, "r+b") as file:
        file.seek(500_000)
        file.write(b"\1")
    with pytest.raises(UnpackError, match="checksum"):
        READS[read](Dataset(tmp_path / source))


@pytest.mark.parametrize("compress", [None, "lz4"])
def test_samples_of_a_saved_list_share_nothing(tmp_path, compress):
    array, masked = np.zeros(3), np.ma.zeros(3)
    samples = [{"x": array, "tied": array, "masked": masked} for _ in range(3000)]
    treepack.save(samples, tmp_path / "list.tpk", compress=compress)
    data = Dataset(tmp_path / "list.tpk")
    for samples in data, data.__getitems__([0, 1, 1]):
        for it in samples:
            it["x"] += 1
            it["masked"] += 1
            assert (it["x"][0], it["tied"][0], it["masked"][0]) == (1, 1, 1)


@linux_only
def test_nor_does_a_scan_hold_many_copies_of_what_they_shared(tmp_path):
    treepack.save([np.zeros(MB, np.uint8)] * 300, tmp_path / "list.tpk")
    data = Dataset(tmp_path / "list.tpk")
    assert peak_growth(lambda: sum(map(len, data))) < 50 * MB


@pytest.mark.parametrize(
    ("value", "count"),
    [(collections.deque(), 150_000), (np.random.default_rng(0), 20_000)],
    ids=["deque", "Generator"],
)
def test_a_column_of_costly_values_opens(tmp_path, value, count):
    column = stored(tmp_path, [{"x": value}] * count).column("x")
    for view in column, pickle.loads(pickle.dumps(column)):
        assert collections.Counter(map(type, view.unpack())) == {type(value): count}


def wide(index, width=100):
    values = [index, None, f"text {index}", decimal.Decimal(index), np.arange(index % 3)]
    return {f"f{it}": values[it % 5] for it in range(width)}


@pytest.mark.parametrize("columns", [None, ["f7", "f0", "f7", "f99"]])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_wide_rows(tmp_path, columns, is_shuffled):
    samples = [wide(it) for it in range(40)]
    if is_shuffled:
        samples = [dict(sorted(it.items(), key=lambda p: hash((p[0], it["f0"])))) for it in samples]
    indices = [39, 0, 7, 7]
    batch = stored(tmp_path, samples).take(indices, columns)
    assert batch.keys() == set(columns or samples[0])
    for key, column in batch.items():
        values = column.tolist() if type(column) is np.ndarray else list(column)
        assert_same(values, [samples[index][key] for index in indices])


def test_wide_rows_with_other_keys(tmp_path):
    data = stored(tmp_path, [wide(0), wide(1, 90) | {3: "a", (1, 2): "b"}, {"f0": 2}])
    assert data.column("f0").tolist() == [0, 1, 2]
    assert list(data.take([1, 1])[1, 2]) == ["b", "b"]
    with pytest.raises(KeyError, match="f95"):
        data.take([0, 1], ["f0", "f95"])


@linux_only
def test_one_column_of_wide_rows_copies_no_other(tmp_path):
    rows = [wide(it) | {"image": np.zeros(100_000, np.uint8)} for it in range(300)]
    data = stored(tmp_path, rows)
    data.column("f0")
    assert peak_growth(lambda: data.column("f0")) < 5 * MB


def test_take_looks_at_each_key_of_a_row_a_few_times(tmp_path):
    class Key(str):
        def __eq__(self, other):
            comparisons.append(other)
            return str.__eq__(self, other)

        __hash__ = str.__hash__

    data, comparisons = stored(tmp_path, [wide(it, 785) for it in range(64)]), []
    assert len(data.take(range(64), [Key(f"f{it}") for it in range(785)])) == 785
    assert len(comparisons) <= 2 * 785


def change_in_place(root):
    def others():
        yield write(f"{root}/{source}{read} longer", range(5000, 12_000))
        yield write(f"{root}/{source}{read} shorter", range(5))

    for source in "folder", "list":
        for read in READS:
            for other in others():
                place = f"{other} {source}"
                samples = list(map(sample, range(5000)))
                stored(place, samples) if source == "folder" else treepack.save(samples, place)
                data = Dataset(place)
                READS[read](data)
                shutil.copyfile(Dataset(other).shards[0], data.shards[0])
                with pytest.raises(UnpackError):
                    READS[read](data)


def cut_while_reading(root):
    data = Dataset(write(root, range(20_000)))
    content, stop = Path(data.shards[0]).read_bytes(), threading.Event()

    def rewrite():
        while not stop.wait(0.002):
            Path(data.shards[0]).write_bytes(content)

    threading.Thread(target=rewrite, daemon=True).start()
    errors = 0
    while errors < 30:
        try:
            data = Dataset(root)
            for start in range(0, 20_000, 1000):
                assert_holds(data.__getitems__([start, start + 7]), [start, start + 7])
            assert data.column("id").tolist() == list(range(20_000))
        except UnpackError:
            errors += 1
    stop.set()


def cut_under_a_worker(root):
    data = Dataset(write(root, range(5000)))
    data[4999]
    if (child := os.fork()) == 0:
        # As a DataLoader's worker does.
        signal.signal(signal.SIGBUS, signal.SIG_DFL)
        os.truncate(data.shards[0], 100)
        with pytest.raises(UnpackError, match="changed or lost while it was open"):
            data[4999]
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


@not_on_windows
@pytest.mark.parametrize("scenario", [change_in_place, cut_while_reading, cut_under_a_worker])
def test_a_file_that_is_changed_in_place_is_an_error(tmp_path, scenario):
    run_function(scenario, str(tmp_path))


@not_on_windows
@pytest.mark.parametrize("source", ["folder", "list", "list with no checksum"])
def test_half_of_a_like_file_is_written_over_it(tmp_path, source):
    def make(name, value):
        samples = [np.arange(5000) + value for _ in range(100)]
        if source == "folder":
            return stored(tmp_path / name, samples)
        treepack.save(samples, tmp_path / name, checksum=source == "list")
        os.utime(tmp_path / name, (0, 0))
        return Dataset(tmp_path / name)

    data, other = make("old", 1), Path(make("new", 2).shards[0]).read_bytes()
    data[0]
    with open(data.shards[0], "r+b") as file:
        file.write(other[: len(other) // 2])
    for index in 0, 10:
        with pytest.raises(UnpackError, match="changed"):
            data[index]


OTHER_BUS_ERRORS = {
    "fault": "view = treepack.view(path)[0]; os.truncate(path, 0); view.sum()",
    "fault after faulthandler": (
        "import faulthandler; faulthandler.enable(); again = treepack.Dataset(path); again[0]\n"
        "if not sys._xoptions: faulthandler.disable()\n"
        "view = treepack.view(path)[0]; os.truncate(path, 0); view.sum()"
    ),
    "sent": "os.kill(os.getpid(), signal.SIGBUS)",
}


@linux_only
@pytest.mark.parametrize("cause", OTHER_BUS_ERRORS)
@pytest.mark.parametrize("flags", [[], ["-X", "faulthandler"]])
def test_any_other_bus_error_goes_where_it_went(tmp_path, cause, flags):
    treepack.save([np.zeros(MB)], tmp_path / "list.tpk")
    script = "import os, resource, signal, sys, treepack; path = sys.argv[1]\n"
    script += "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); data = treepack.Dataset(path)\n"
    script += f"data[0]; {OTHER_BUS_ERRORS[cause]}"
    command = [sys.executable, *flags, "-c", script, tmp_path / "list.tpk"]
    child = subprocess.run(command, capture_output=True, timeout=60)
    is_reported = b"Fatal Python error: Bus error" in child.stderr
    assert (child.returncode, is_reported) == (-signal.SIGBUS, bool(flags))


def test_a_saved_list_that_is_replaced_is_never_mixed_with_the_new_one(tmp_path):
    treepack.save(list(map(sample, range(50))), path := tmp_path / "list.tpk")
    data, unread = Dataset(path), Dataset(path)
    data[0]
    treepack.save(list(map(sample, range(50, 100))), path)
    assert_holds(data, range(50))
    with pytest.raises(UnpackError, match="replaced"):
        unread[0]
