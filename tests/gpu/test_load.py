"""`load` to a device. With `mmap`, it reads the file straight into the staging blocks."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import treepack
from gpu import STANDIN
from gpu.device import (
    MB,
    assert_on_device,
    assert_same,
    before_host_copy,
    counting,
    each_library,
    entering,
    own,
    random,
    rows,
    run_python,
    standin_only,
)
from treepack import UnpackError
from treepack.cuda import configure

pytestmark = each_library


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.tpk"


def resident_kb(path):
    """How much of the process's map of `path` has been faulted in."""
    return int(
        re.search(r"Rss: +(\d+)", Path("/proc/self/smaps").read_text().split(str(path))[1])[1]
    )


@pytest.mark.parametrize("options", [{}, {"checksum": False}, {"compress": "lz4"}], ids=str)
@pytest.mark.parametrize("mmap", [False, True])
def test_the_tree_is_the_same(path, options, mmap, any_budget):
    host = {"noise": random(3 * MB + 1, "u1"), "zeros": np.zeros(MB, "f4"), "rows": rows(99)}
    treepack.save(own(host), path, **options)
    assert_on_device(treepack.load(path, mmap=mmap, device="cuda"), host)
    assert str(path) not in map(os.path.realpath, Path("/proc/self/fd").iterdir())


def test_a_flipped_bit_never_reaches_the_device(path):
    treepack.save(own(np.zeros(MB, "f4")), path)
    with open(path, "r+b") as file:
        file.seek(MB)
        file.write(b"\1")
    with pytest.raises(UnpackError, match="checksum"):
        treepack.load(path, device="cuda")


@standin_only
def test_large_arrays_are_read_in_bulk_while_the_last_chunk_goes_up(path, monkeypatch):
    host, in_flight, resident = {f"w{n}": random(4 * MB, seed=n) for n in range(4)}, [], []
    treepack.save(own(host), path)
    configure(pinned_bytes=32 * MB)
    before = STANDIN.counts

    def note():
        counts = STANDIN.counts - before
        in_flight.append(counts["transfers"] - counts["waits"])
        resident.append(resident_kb(path))

    before_host_copy(monkeypatch, note)
    with counting() as counts:
        back = treepack.load(path, mmap=True, device="cuda")
    assert (in_flight, counts["transfers"]) == ([0, 1, 1, 1], 4)
    assert len(set(resident)) == 1, "the arrays were copied from the map"
    assert_on_device(back, host)


def test_a_file_that_is_cut_short_meanwhile(path, monkeypatch):
    treepack.save(own(random(MB)), path)
    before_host_copy(monkeypatch, lambda: os.truncate(path, MB))
    with pytest.raises(UnpackError, match="cut short") as raised:
        treepack.load(path, mmap=True, device="cuda")
    assert str(path) in raised.value.__notes__[0]
    assert str(path) not in map(os.path.realpath, Path("/proc/self/fd").iterdir())


def test_a_file_that_is_replaced_meanwhile(path, monkeypatch):
    host = {"a": random(MB), "b": random(99)}
    treepack.save(own(host), path)
    before_host_copy(monkeypatch, lambda: treepack.save({"c": random(MB, seed=1)}, path))
    assert_on_device(treepack.load(path, mmap=True, device="cuda"), host)


def test_what_stays_on_the_host_is_still_a_view(path):
    host = random(MB)
    treepack.save(own(host), path)
    assert_same(treepack.load(path, mmap=True, device="source"), host)


LATE = """
import threading, treepack, treepack.cuda._upload
def load():
    threading.main_thread().join()
    back = treepack.load(sys.argv[1], mmap=True, device="cuda")
    device.assert_on_device(back, device.random(1 << 20))
    print("loaded")
threading.Thread(target=load).start()
"""


def test_in_a_thread_that_outlives_the_main_one(path, library):
    treepack.save(own(random(MB)), path)
    assert run_python(entering(library) + LATE, path) == "loaded\n"
