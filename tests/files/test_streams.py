import bz2
import gzip
import io
import lzma
import os
import socket
import struct
import subprocess
import sys
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import treepack
from files.trees import large, sample
from support.compare import assert_same
from support.memory import MB, linux_only, not_on_windows, peak_growth

TREES = [sample(), None, large(size=100_000), [], "last"]
FRAMES = [treepack.pack(tree, checksum=True) for tree in TREES]


class Trickle(io.RawIOBase):
    """A stream that moves at most `step` bytes in a call."""

    def __init__(self, step, content=b""):
        self.step, self.inner = step, io.BytesIO(content)

    def write(self, data):
        return self.inner.write(data[: self.step])

    def readinto(self, buffer):
        return self.inner.readinto(buffer[: self.step])


class Minimal:
    """The least that passes for a file, as some storage clients offer."""

    def __init__(self):
        self.content = bytearray()

    def write(self, data):
        self.content += data

    def read(self, size):
        data = bytes(self.content[: min(size, 1000)])
        del self.content[: len(data)]
        return data


def write_all(file):
    assert [treepack.write(tree, file) for tree in TREES] == [len(frame) for frame in FRAMES]


@pytest.mark.parametrize("opener", [open, io.FileIO, gzip.open, bz2.open, lzma.open])
def test_files(tmp_path, opener):
    with opener(tmp_path / "log", "wb") as file:
        write_all(file)
    with opener(tmp_path / "log", "ab") as file:
        treepack.write("appended", file)
    with opener(tmp_path / "log", "rb") as file:
        assert_same(treepack.read(file), TREES[0])
        assert file.tell() == len(FRAMES[0])
        assert_same(list(treepack.iter_read(file)), [*TREES[1:], "appended"])
        with pytest.raises(EOFError):
            treepack.read(file)


@pytest.mark.parametrize("step", [1, 47, 4097])
def test_short_writes_and_reads(step):
    sink = Trickle(step)
    write_all(sink)
    assert sink.inner.getvalue() == b"".join(FRAMES)
    assert_same(list(treepack.iter_read(Trickle(step, b"".join(FRAMES)))), TREES)


def test_a_file_with_only_read_and_write():
    file = Minimal()
    write_all(file)
    assert_same(list(treepack.iter_read(file)), TREES)


@pytest.mark.parametrize("buffering", [0, -1])
def test_a_conversation_over_pipes_needs_no_flush(buffering):
    echo = """
import sys, treepack
for tree in treepack.iter_read(sys.stdin.buffer):
    treepack.write(tree, sys.stdout.buffer)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": buffering}
    with subprocess.Popen([sys.executable, "-c", echo], **pipes) as child:
        for tree in [*TREES, large()]:
            treepack.write(tree, child.stdin)
            assert_same(treepack.read(child.stdout), tree)
        child.stdin.close()
        with pytest.raises(EOFError):
            treepack.read(child.stdout)
    assert child.returncode == 0


@pytest.mark.parametrize("as_file", [False, True])
def test_sockets(as_file):
    trees = [*TREES, large(size=10 * MB)]

    def send(address):
        # With a timeout, a socket takes only what fits its buffer in one call.
        with socket.create_connection(address, timeout=60) as ours, ours.makefile("wb") as file:
            for tree in trees:
                treepack.write(tree, file if as_file else ours)

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        sent = pool.submit(send, server.getsockname())
        with server.accept()[0] as theirs, theirs.makefile("rb") as file:
            assert_same(list(treepack.iter_read(file if as_file else theirs)), trees)
        sent.result()


def test_a_timeout_between_frames_loses_nothing():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.settimeout(0.01)
        with pytest.raises(TimeoutError):
            treepack.read(theirs)
        treepack.write(sample(), ours)
        assert_same(treepack.read(theirs), sample())


def test_a_stream_that_would_block_is_not_taken_for_ended():
    ends = os.pipe()
    for end in ends:
        os.set_blocking(end, False)
    with io.FileIO(ends[0], "rb") as source, io.FileIO(ends[1], "wb") as sink:
        with pytest.raises(BlockingIOError, match="blocking stream"):
            next(treepack.iter_read(source))
        with pytest.raises(BlockingIOError, match="blocking stream"):
            treepack.write(large(), sink)


def test_arrays_are_writable_aligned_and_independent():
    first, second = treepack.iter_read(io.BytesIO(FRAMES[2] * 2))
    assert first["noise"].ctypes.data % 64 == 0
    first["noise"][:] = 0
    assert_same(second, TREES[2])


def test_iter_read_keeps_no_tree_alive():
    trees = treepack.iter_read(io.BytesIO(FRAMES[2] * 2))
    array = weakref.ref(next(trees)["noise"])
    assert array() is None


def test_every_cut_is_an_error_after_the_whole_frames():
    for cut in range(1, len(FRAMES[0])):
        trees = treepack.iter_read(io.BytesIO(FRAMES[1] + FRAMES[4] + FRAMES[0][:cut]))
        assert [next(trees), next(trees)] == [None, "last"]
        with pytest.raises(treepack.UnpackError, match="truncated"):
            next(trees)


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_a_cut_compressed_file_is_no_clean_end(module):
    whole, rest = module.compress(FRAMES[0]), module.compress(FRAMES[2])
    for cut in 30, len(rest) // 2:
        with module.open(io.BytesIO(whole + rest[:cut])) as file:
            assert_same(treepack.read(file), TREES[0])
            with pytest.raises(treepack.UnpackError, match="truncated"):
                treepack.read(file)


def test_a_gzip_file_cut_between_frames_is_no_clean_end():
    trees = treepack.iter_read(gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(FRAMES[4])[:-8])))
    assert next(trees) == "last"
    with pytest.raises(treepack.UnpackError, match="truncated"):
        next(trees)


def claiming(length):
    """A valid header with a false length."""
    fields = FRAMES[1][:8] + struct.pack("<Q", length) + FRAMES[1][16:44]
    return fields + struct.pack("<I", zlib.crc32(fields))


@linux_only
@pytest.mark.parametrize("length", [2**31, 2**40, 2**60])
@pytest.mark.parametrize("sent", [100, 20 * MB])
def test_a_false_length_is_not_allocated(length, sent):
    file = io.BytesIO(claiming(length) + bytes(sent))

    def read():
        with pytest.raises(treepack.UnpackError, match=f"{48 + sent} of its {length} bytes"):
            treepack.read(file)

    # Not even as address space.
    import resource

    limits = resource.getrlimit(resource.RLIMIT_AS)
    room = psutil.Process().memory_info().vms + 500 * MB
    resource.setrlimit(resource.RLIMIT_AS, (room, limits[1]))
    try:
        assert peak_growth(read) < 2 * sent + 8 * MB
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_max_size_refuses_a_long_frame_unread():
    file = io.BytesIO(FRAMES[2])
    with pytest.raises(treepack.UnpackError, match="max_size=1000"):
        treepack.read(file, max_size=1000)
    assert file.tell() == 48


@linux_only
def test_a_large_frame_is_held_once(tmp_path):
    array = np.arange(10 * MB)
    with open(tmp_path / "log", "w+b") as file:
        assert peak_growth(lambda: treepack.write(array, file)) < 16 * MB
        file.seek(0)
        assert peak_growth(lambda: treepack.read(file)) < 1.2 * array.nbytes
        file.seek(0)
        assert_same(treepack.read(file), array)


def test_a_refused_tree_writes_nothing():
    file = io.BytesIO()
    with pytest.raises(treepack.PackError):
        treepack.write([large(), object()], file)
    assert file.getvalue() == b""


def test_a_foreign_stream_is_refused():
    with pytest.raises(treepack.UnpackError, match="not a treepack"):
        treepack.read(io.BytesIO(b"HTTP/1.1 404 Not Found\r\n"))


@pytest.mark.parametrize(
    "call", [treepack.read, treepack.iter_read, lambda f: treepack.write(1, f)]
)
def test_what_is_no_binary_stream_is_refused_with_the_fix(tmp_path, call):
    with pytest.raises(TypeError, match="frames are binary"):
        call(io.StringIO())
    for path in tmp_path / "log", "log":
        with pytest.raises(TypeError, match=r"for a path, use open\(path"):
            call(path)


@pytest.mark.parametrize("method", ["flush", "seekable"])
def test_an_upload_that_cannot_flush(method):
    class Upload(io.BufferedIOBase):
        def write(self, data):
            return sent.write(data)

        def close(self):
            pass

    def unsupported(self):
        raise io.UnsupportedOperation(method)

    sent = io.BytesIO()
    setattr(Upload, method, unsupported)
    treepack.write(sample(), Upload())
    assert sent.getvalue() == FRAMES[0]


def test_gzip_over_a_socket_delivers_each_frame_as_it_is_sent():
    left, right = socket.socketpair()
    right.settimeout(5)
    with (
        left,
        right,
        left.makefile("wb") as sending,
        right.makefile("rb", buffering=0) as receiving,
        gzip.open(sending, "wb") as out,
        gzip.open(receiving, "rb") as source,
    ):
        for seed in range(3):
            treepack.write(sample(seed), out)
            assert_same(treepack.read(source), sample(seed))


@not_on_windows
@pytest.mark.parametrize("checksum", [False, True])
@pytest.mark.parametrize("count", [500, 511, 512, 1500])
def test_parts_fit_one_call_of_writev(tmp_path, count, checksum):
    tree = [np.full(40_001 + index % 7, index % 251, "u1").reshape(1, -1) for index in range(count)]
    tree.append(np.ones(MB))
    parts = treepack.pack_parts(tree, checksum=checksum)
    with open(tmp_path / "tree.tpk", "wb") as file:
        os.writev(file.fileno(), parts)
    assert_same(treepack.load(tmp_path / "tree.tpk"), tree)
    assert any(np.shares_memory(part, tree[-1]) for part in parts)
