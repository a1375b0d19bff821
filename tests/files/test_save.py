import ctypes
import dataclasses
import errno
import functools
import gc
import io
import os
import signal
import stat
import subprocess
import sys

import numpy as np
import psutil
import pytest

import treepack
from files.trees import large, sample
from support.compare import assert_same
from support.memory import MB, linux_only, not_on_windows, peak_growth

load_mapped = functools.partial(treepack.load, mmap=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.tpk"


@pytest.mark.parametrize("spell", [str, os.fsencode, lambda path: path])
def test_round_trip(path, spell):
    treepack.save(sample(), spell(path))
    assert path.read_bytes() == treepack.pack(sample(), checksum=True)
    loaded = treepack.load(spell(path))
    assert_same(loaded, sample())
    assert loaded["head"] is loaded["embedding"]
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("name", ["tree.tpk", "n" * 255, "東" * 85, "🌳" * 63])
def test_relative_and_long_names(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    treepack.save(1, name)
    assert treepack.load(name) == 1


@pytest.mark.parametrize("load", [treepack.load, load_mapped])
def test_changing_loaded_arrays_changes_nothing_else(path, load):
    treepack.save(large(), path)
    path.chmod(0o444)
    first, second = load(path), load(path)
    assert not first["steps"].flags.owndata
    first["steps"][:] = -1
    assert_same(second, large())
    assert path.read_bytes() == treepack.pack(large(), checksum=True)


def test_loaded_arrays_outlive_their_file(path):
    treepack.save(large(0), path)
    old, lazy = load_mapped(path), treepack.view(path)
    treepack.save(large(1, size=4096), path)
    assert_same(treepack.load(path), large(1, size=4096))
    path.unlink()
    gc.collect()
    assert_same(old, large(0))
    assert_same(lazy.unpack(), large(0))


def test_a_loaded_tree_can_be_changed_and_saved_over_its_file(path):
    treepack.save(large(), path)
    tree = load_mapped(path)
    tree["steps"][5] = -7
    treepack.save(tree, path)
    assert_same(treepack.load(path), tree)
    assert treepack.load(path)["steps"][5] == -7
    del tree
    assert os.listdir(path.parent) == [path.name]


def test_the_system_s_errors_keep_their_type(tmp_path):
    for path, kind in (tmp_path / "no" / "such", FileNotFoundError), (tmp_path, OSError):
        with pytest.raises(kind) as raised:
            treepack._native.ByteSource.open(path, True, False, False)
        assert raised.value.filename == str(path)
        assert raised.value.errno in (errno.ENOENT, errno.EISDIR, errno.EACCES, errno.ENODEV)


@not_on_windows
@pytest.mark.parametrize("open_tree", [treepack.load, load_mapped, treepack.view, treepack.Dataset])
def test_an_error_that_is_kept_holds_no_descriptor(path, open_tree):
    path.write_bytes(treepack.pack([large()])[:-1])
    before = psutil.Process().num_fds()
    with pytest.raises(treepack.UnpackError, match="the file ends after") as raised:
        open_tree([path] if open_tree is treepack.Dataset else path)
    assert raised.value.__traceback__ is not None
    assert psutil.Process().num_fds() == before


@not_on_windows
@pytest.mark.parametrize("open_tree", [load_mapped, treepack.view])
def test_no_descriptor_is_held_and_the_map_is_released(path, open_tree):
    treepack.save(large(), path)
    process = psutil.Process()
    before = process.num_fds()
    kept = [open_tree(path)["noise"] for _ in range(50)]
    assert process.num_fds() == before
    assert str(path) in {region.path for region in process.memory_maps()}
    del kept
    assert str(path) not in {region.path for region in process.memory_maps()}


def test_view_takes_a_path(path):
    treepack.save(sample(), path)
    for view in treepack.view(path), treepack.view(str(path)):
        assert view["records"][2]["score"] == 1.0
        assert not view["embedding"].flags.writeable


@dataclasses.dataclass
class Point:
    x: int


def test_load_takes_the_options_of_unpack(path):
    treepack.save([Point(1), np.arange(3), list(range(10_000))], path)
    with pytest.raises(treepack.UnpackError, match="Point"):
        treepack.load(path)
    point, array, _ = treepack.load(path, trusted=True, copy=True)
    assert point == Point(1)
    assert array.flags.owndata
    with pytest.raises(treepack.UnpackError, match="max_size"):
        treepack.load(path, trusted=True, max_size=1000)


@linux_only
@pytest.mark.parametrize("checksum", [False, True])
@pytest.mark.parametrize("shape", ["one array", "small arrays", "strided"])
def test_save_makes_no_second_copy(path, shape, checksum):
    block = np.ones((3200, 2500))
    tree = {"one array": block, "small arrays": list(block), "strided": block[:, ::-1]}[shape]
    assert peak_growth(lambda: treepack.save(tree, path, checksum=checksum)) < 16 * MB
    assert peak_growth(lambda: treepack.load(path)) < path.stat().st_size + 2 * MB
    assert peak_growth(lambda: load_mapped(path)) < 16 * MB
    assert np.array_equal(treepack.load(path), tree)


@linux_only
@pytest.mark.parametrize(
    "make",
    [
        lambda n: n.to_bytes(3000, "big"),
        lambda n: f"{n:01000}",
        lambda n: f"東{n}" * 200,
        lambda n: bytearray(3000),
    ],
    ids=["bytes", "str", "wide str", "bytearray"],
)
def test_nor_of_strings(path, make):
    tree = list(map(make, range(100 * MB // len(make(50_000)) // 2)))
    assert peak_growth(lambda: treepack.save(tree, path)) < 0.3 * path.stat().st_size
    assert treepack.load(path) == tree


@linux_only
@pytest.mark.parametrize("open_tree", [treepack.load, treepack.view])
def test_more_small_files_than_a_process_has_maps(path, open_tree):
    treepack.save(np.arange(3), path)
    process = psutil.Process()
    before = len(process.memory_maps(grouped=False))
    kept = [open_tree(path) for _ in range(70_000)]
    assert len(process.memory_maps(grouped=False)) < before + 1000
    assert kept[-1].tolist() == [0, 1, 2]
    assert kept[-1].flags.writeable == (open_tree is treepack.load)


@linux_only
@pytest.mark.parametrize("size", [3, 1_000_000])
def test_a_write_that_ignores_the_read_only_flag_reaches_no_file(path, size):
    treepack.save(np.zeros(size), path)
    array = treepack.view(path)
    ctypes.memset(array.ctypes.data, 1, 8)
    assert not treepack.view(path).any()


class TestTheOldFileSurvives:
    @pytest.fixture(autouse=True)
    def old(self, path):
        treepack.save(sample(), path)
        loaded = treepack.load(path)
        yield
        assert path.read_bytes() == treepack.pack(sample(), checksum=True)
        assert_same(loaded, sample())

    def test_a_pack_error(self, path):
        with pytest.raises(treepack.PackError, match=r'tree\["bad"\]'):
            treepack.save(large() | {"bad": object()}, path)
        assert os.listdir(path.parent) == [path.name]

    @not_on_windows
    def test_a_write_that_fails_midway(self, path):
        import resource

        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        try:
            with pytest.raises(OSError) as raised:
                treepack.save(large(), path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(path))
        assert os.listdir(path.parent) == [path.name]

    @pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
    def test_a_sync_that_fails(self, path, monkeypatch, error):
        def fail(descriptor):
            raise error

        monkeypatch.setattr(os, "fsync", fail)
        with pytest.raises(type(error)):
            treepack.save(large(), path)
        assert os.listdir(path.parent) == [path.name]

    @not_on_windows
    def test_a_kill_midway(self, path):
        # The kernel kills the writer as its file passes 1 MB, with no chance to clean up.
        script = """
import resource, signal, sys, numpy, treepack
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
treepack.save(numpy.ones(10**6), sys.argv[1])
"""
        assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGXFSZ
        assert os.listdir(path.parent) == [path.name] or sys.platform != "linux"


def test_the_data_is_synced_before_the_rename_and_the_folder_after(path, monkeypatch):
    synced = []

    def record(descriptor):
        status = os.fstat(descriptor)
        synced.append(("folder" if stat.S_ISDIR(status.st_mode) else status.st_size, path.exists()))

    monkeypatch.setattr(os, "fsync", record)
    treepack.save(large(), path)
    folder = [] if sys.platform == "win32" else [("folder", True)]
    assert synced == [(len(treepack.pack(large(), checksum=True)), False), *folder]


@not_on_windows
def test_permissions_are_those_that_open_would_leave(path):
    mask = os.umask(0o027)
    try:
        treepack.save(1, path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        for mode in 0o600, 0o664:
            path.chmod(mode)
            treepack.save(2, path)
            assert stat.S_IMODE(path.stat().st_mode) == mode
    finally:
        os.umask(mask)


@pytest.mark.skipif(
    sys.platform == "win32" or os.geteuid() != 0, reason="only root can give a file away"
)
def test_the_owner_and_group_are_kept(path):
    treepack.save(1, path)
    os.chown(path, 1234, 5678)
    path.chmod(0o2750)
    treepack.save(2, path)
    status = path.stat()
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (1234, 5678, 0o2750)


@pytest.mark.parametrize("refused", [["chmod", "chown"], ["chmod", "chown", "nameless_file"]])
def test_a_mount_that_refuses_what_is_not_needed(path, monkeypatch, refused):
    def refuse(*arguments, **options):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    treepack.save(1, path)
    for name in refused:
        monkeypatch.setattr(
            os if hasattr(os, name) else treepack._native, name, refuse, raising=False
        )
    treepack.save(2, path)
    assert (treepack.load(path), os.listdir(path.parent)) == (2, [path.name])


@not_on_windows
def test_a_link_stays_a_link(path):
    link = path.with_name("latest.tpk")
    link.symlink_to(path.name)
    for value in 1, 2:
        treepack.save(value, link)
        assert link.is_symlink()
        assert treepack.load(path) == value


@pytest.mark.parametrize("call", [treepack.load, lambda path: treepack.save(1, path)])
def test_what_is_no_regular_file_is_refused(tmp_path, call):
    missing = tmp_path / "no" / "tree.tpk"
    with pytest.raises(FileNotFoundError) as raised:
        call(missing)
    assert raised.value.filename == str(missing)
    for nameless in "", f"{tmp_path}/folder/":
        with pytest.raises(FileNotFoundError):
            call(nameless)
    with pytest.raises(IsADirectoryError):
        call(tmp_path)
    if sys.platform != "win32":
        os.mkfifo(tmp_path / "pipe")
        with pytest.raises(OSError, match="Not a regular file"):
            call(tmp_path / "pipe")
        assert (tmp_path / "pipe").is_fifo()
    with pytest.raises(TypeError, match="takes a path, not BytesIO"):
        call(io.BytesIO())


def test_swapped_arguments_and_frames_in_place_of_paths_are_named(path):
    for first, second in (path, sample()), ("ck.tpk", [1]), ("ck.tpk", np.ones(2)):
        with pytest.raises(TypeError, match=r"arguments are swapped: it is save\(tree, path\)"):
            treepack.save(first, second)
    with pytest.raises(TypeError, match="for an open file, use write"):
        treepack.save("a string is a tree", io.BytesIO())
    with pytest.raises(TypeError, match=r"arguments are swapped: it is write\(tree, file\)"):
        treepack.write(io.BytesIO(), sample())
    with pytest.raises(TypeError, match="use unpack"):
        treepack.load(treepack.pack(1))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda frame: b"", "empty"),
        (lambda frame: b"id,text\n" * 20, "not a treepack"),
        (lambda frame: frame[:20], "truncated"),
        (lambda frame: frame[:-1], "truncated"),
        (lambda frame: frame * 2, "several frames.*iter_read"),
        (lambda frame: frame + frame[:100], "several frames.*iter_read"),
        (lambda frame: frame + b"\0" * 100, "100 bytes that are not a frame"),
    ],
)
@pytest.mark.parametrize("open_tree", [treepack.load, load_mapped, treepack.view])
def test_the_cause_and_the_file_are_named(path, open_tree, content, cause):
    path.write_bytes(content(treepack.pack(sample(), checksum=True)))
    with pytest.raises(treepack.UnpackError) as raised:
        open_tree(path)
    assert repr(str(path)) in raised.value.__notes__[0]
    raised.value.__notes__.clear()
    raised.match(cause)
