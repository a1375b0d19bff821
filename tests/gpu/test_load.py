"""`load` to a device. With `mmap`, it reads the file straight into the staging blocks."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest

import treepack
from gpu import STANDIN
from gpu.device import (
    KB,
    MB,
    assert_on_device,
    assert_same,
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


@pytest.fixture
def on_read(monkeypatch):
    """Has a function called before each read, with the size asked for. It may return a smaller."""
    read = os.preadv

    def install(hook):
        def watched(descriptor, rooms, offset):
            return read(descriptor, [rooms[0][: hook(len(rooms[0]))]], offset)

        monkeypatch.setattr(os, "preadv", watched)

    return install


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
def test_large_arrays_are_read_in_bulk_while_the_last_chunk_goes_up(path, on_read, monkeypatch):
    host, reads = {f"w{n}": random(4 * MB, seed=n) for n in range(4)}, []
    treepack.save(own(host), path)
    configure(pinned_bytes=32 * MB)
    monkeypatch.setattr(treepack._native, "copy", lambda *_: pytest.fail("a copy from the map"))
    before = STANDIN.counts.copy()

    def note(size):
        counts = STANDIN.counts - before
        reads.append((size, counts["transfers"] - counts["waits"], threading.current_thread()))

    on_read(note)
    with counting() as counts:
        back = treepack.load(path, mmap=True, device="cuda")
    sizes, in_flight, threads = zip(*reads, strict=True)
    assert (sizes, counts["transfers"]) == ((4 * MB,) * 16, 4)
    assert in_flight == (0,) * 4 + (1,) * 12
    assert threading.current_thread() not in threads
    assert_on_device(back, host)


def test_short_reads(path, on_read):
    host = random(MB)
    treepack.save(own(host), path)
    on_read(lambda size: min(size, 100 * KB + 1))
    assert_on_device(treepack.load(path, mmap=True, device="cuda"), host)


def test_a_file_that_is_cut_short_meanwhile(path, on_read):
    treepack.save(own(random(MB)), path)
    on_read(lambda _: os.truncate(path, MB))
    with pytest.raises(UnpackError, match="cut short"):
        treepack.load(path, mmap=True, device="cuda")


def test_a_file_that_is_replaced_as_it_is_opened(path, monkeypatch):
    newer, map_file = {"b": random(MB, seed=1), "c": random(99)}, treepack._native.map_file
    treepack.save(own({"a": random(MB)}), path)

    def replace_and_map(*arguments):
        treepack.save(own(newer), path)
        return map_file(*arguments)

    monkeypatch.setattr(treepack._native, "map_file", replace_and_map)
    assert_on_device(treepack.load(path, mmap=True, device="cuda"), newer)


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
