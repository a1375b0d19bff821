"""Logs: many writers, writes that fail, and reading on after damage."""

import functools
import gzip
import io
import itertools
import multiprocessing
import os
import random
import signal
import socket
import struct
import tempfile
import threading
import time
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treepack
from support.memory import linux_only, not_on_windows
from support.programs import run_function


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.tpk"


def entry(step, size=500):
    return {"step": step, "values": np.full(size, step, np.int32)}


def frame(step, size=500, checksum=True):
    return treepack.pack(entry(step, size), checksum=checksum)


def steps(entries):
    """Of entries that are each sound."""
    found = []
    for item in entries:
        assert (item["values"] == item["step"]).all()
        found.append(item["step"])
    return found


def read_steps(path):
    with open(path, "rb") as file:
        return steps(treepack.iter_read(file))


class Pipe:
    """A stream that cannot seek, and gives few bytes at a time."""

    def __init__(self, content):
        self.inner = io.BytesIO(content)

    def read(self, size):
        return self.inner.read(min(size, 777))


def recover(file):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        entries = list(treepack.iter_read(file, recover=True))
    assert all(it.category is RuntimeWarning and it.filename == __file__ for it in caught)
    return entries, [str(it.message) for it in caught]


class TestDamage:
    def test_a_torn_frame_and_then_an_append(self, path):
        with open(path, "ab") as file:
            treepack.write(entry(0), file)
            size = treepack.write(entry(1), file)
        os.truncate(path, size + 1000)
        with open(path, "ab") as file:
            for step in 2, 3:
                treepack.write(entry(step), file)
        seen = []
        with open(path, "rb") as file, pytest.raises(treepack.UnpackError, match="recover=True"):
            seen.extend(treepack.iter_read(file))
        assert steps(seen) == [0]
        with open(path, "rb") as file:
            entries, [warning] = recover(file)
        assert steps(entries) == [0, 2, 3]
        assert f"1,000 bytes from byte {size:,} on" in warning

    @pytest.mark.parametrize("kind", [io.BytesIO, Pipe])
    @pytest.mark.parametrize("later_size", [3, 30, 300])
    def test_a_tear_at_every_byte(self, kind, later_size):
        # This text needs a legend, which follows the header.
        torn = treepack.pack(entry(1, 30) | {"text": "東" * 90}, checksum=True)
        later = b"".join(frame(step, later_size) for step in (2, 3))
        for size in range(1, len(torn)):
            entries, warned = recover(kind(frame(0) + torn[:size] + later))
            assert (steps(entries), len(warned)) == ([0, 2, 3], 1), size

    @pytest.mark.parametrize("seed", range(40))
    def test_logs_with_many_faults_give_every_whole_entry(self, seed):
        choose, content, whole = random.Random(seed), bytearray(), []
        for step in range(30):
            data = bytearray(frame(step, choose.choice([1, 100, 5000])))
            fault = choose.choice([None, None, "tear", "flip"])
            if fault == "tear":
                del data[choose.randrange(1, len(data) - 4) :]
            elif fault == "flip":
                data[choose.randrange(4, len(data))] ^= 1 << choose.randrange(8)
            else:
                whole.append(step)
            content += data
        assert steps(recover(Pipe(content))[0]) == whole

    @pytest.mark.parametrize("junk", [b"\0" * 5_000_000, b"a line of text\n", b"\x89TP"], ids=len)
    def test_other_bytes_before_between_and_after(self, junk):
        entries, warned = recover(io.BytesIO(junk + frame(0) + junk + frame(1) + junk))
        assert steps(entries) == [0, 1]
        assert [f"over {len(junk):,} bytes" in it for it in warned] == [True] * 3

    @pytest.mark.parametrize("fault", [bytes(512), b"\x88" + frame(9)[1:]], ids=len)
    def test_entries_between_a_large_torn_frame_and_more_damage(self, fault):
        later = b"".join(frame(step, 5) for step in range(2, 50))
        content = frame(1, 1_000_000)[:3000] + later + fault + frame(50)
        assert steps(recover(io.BytesIO(content))[0]) == list(range(2, 51))

    def test_frames_that_a_damaged_entry_holds_are_no_entries(self):
        outer = treepack.pack({"frames": [frame(7), frame(8)], **entry(1)}, checksum=True)
        flipped = outer[:-9] + b"\1" + outer[-8:]
        for damaged in flipped, outer[:-500]:
            assert steps(recover(io.BytesIO(frame(0) + damaged + frame(2)))[0]) == [0, 2]

    @pytest.mark.parametrize("opener", [open, io.FileIO])
    @pytest.mark.parametrize("missing", [1, 3, 20, 1000])
    def test_a_torn_frame_with_no_checksum_gives_no_wrong_value(self, path, opener, missing):
        path.write_bytes(frame(0, checksum=False) + frame(1, checksum=False)[:-missing] + frame(2))
        with opener(path, "rb") as file:
            assert steps([treepack.read(file)]) == [0]
            with pytest.raises(treepack.UnpackError, match="torn.*recover=True"):
                treepack.read(file)
        with opener(path, "rb") as file:
            assert steps(recover(file)[0]) == [0, 2]

    @pytest.mark.parametrize("size", [0, 1, 30])
    @pytest.mark.parametrize("later_checksum", [False, True])
    def test_a_frame_with_a_short_header_torn_at_every_byte(self, size, later_checksum):
        first, torn = frame(0, size, checksum=False), frame(1, size, checksum=False)
        assert torn[4:6] == b"\2\0"
        for kept in range(1, len(torn)):
            content = first + torn[:kept] + frame(2, size, later_checksum) + frame(3)
            file = io.BytesIO(content)
            assert steps([treepack.read(file)]) == [0]
            with pytest.raises(treepack.UnpackError, match="recover=True"):
                treepack.read(file)
            entries, warned = recover(io.BytesIO(content))
            assert (steps(entries), len(warned)) == ([0, 2, 3] if later_checksum else [0, 3], 1)

    def test_any_flipped_bit_of_a_short_header_is_passed_over(self):
        for position, bit in itertools.product(range(16), range(8)):
            damaged = bytearray(frame(1, 1, checksum=False))
            damaged[position] ^= 1 << bit
            entries, warned = recover(Pipe(frame(0, 1, checksum=False) + damaged + frame(2)))
            assert (steps(entries), len(warned)) == ([0, 2], 1), (position, bit)

    def test_a_frame_with_no_checksum_may_hold_frames_and_be_followed_by_other_bytes(self):
        file = io.BytesIO(treepack.pack(frame(1)) + b"the rest")
        assert (treepack.read(file), file.read()) == (frame(1), b"the rest")

    def test_only_a_checksum_ends_the_damage(self):
        unchecked = frame(1, checksum=False)
        entries, _ = recover(io.BytesIO(b"?" + unchecked + frame(2) + unchecked))
        assert steps(entries) == [2, 1]

    def test_a_cut_gzip_file(self):
        content = gzip.compress(frame(0) + frame(1, 100_000), 0)
        entries, warned = recover(gzip.GzipFile(fileobj=io.BytesIO(content[:50_000])))
        assert steps(entries) == [0]
        assert "the stream is truncated" in warned[-1]

    def test_what_is_no_damage_is_still_an_error(self):
        header = bytearray(frame(1)[:44])
        header[4] = 3
        newer = bytes(header) + struct.pack("<I", zlib.crc32(header)) + frame(1)[48:]
        for start in b"", b"junk":
            with pytest.raises(treepack.UnpackError, match="too new"):
                recover(io.BytesIO(start + newer))
            with pytest.raises(treepack.UnpackError, match="max_size"):
                next(treepack.iter_read(io.BytesIO(start + frame(1)), recover=True, max_size=999))


OPENERS = {
    "append": lambda path: open(path, "ab"),  # noqa: SIM115
    "unbuffered": lambda path: open(path, "ab", 0),  # noqa: SIM115
    "large buffer": lambda path: open(path, "wb", 1 << 24),  # noqa: SIM115
    "update": lambda path: open(path, "w+b"),  # noqa: SIM115
    "wrapper": lambda path: tempfile.NamedTemporaryFile(dir=os.path.dirname(path)),  # noqa: SIM115
}


def fill_the_disk(path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for name, size in itertools.product(OPENERS, [500, 50_000, 1_000_000]):
        if (name, size) == ("wrapper", 500):
            # It stays in a buffer that only the wrapper reaches.
            continue
        with OPENERS[name](f"{path}.{name}.{size}") as file:
            before = treepack.write(entry(0), file)
            # To the writer, a limit on a file's size is a disk that fills in the middle of a write.
            resource.setrlimit(resource.RLIMIT_FSIZE, (before + 2 * size, limits[1]))
            with pytest.raises(OSError, match="too large"):
                treepack.write(entry(1, size), file)
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert (os.path.getsize(file.name), file.tell()) == (before, before)
            treepack.write(entry(2), file)
            assert read_steps(file.name) == [0, 2], (name, size)


def interrupt_writes(path):
    def interrupt(*_):
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    tree, choose, interrupted = entry(1, 2_000_000), random.Random(0), 0
    for name in [*OPENERS] * 8:
        with OPENERS[name](f"{path}.{name}") as file:
            file.truncate(0)
            treepack.write(entry(0), file)
            try:
                signal.setitimer(signal.ITIMER_REAL, choose.uniform(0.0001, 0.003))
                while True:
                    treepack.write(tree, file)
            except KeyboardInterrupt:
                treepack.write(entry(2), file)
            first, *middle, last = read_steps(file.name)
            assert (first, set(middle) - {1}, last) == (0, set(), 2)
            interrupted += not middle
    assert interrupted


class FailingFile(io.FileIO):
    def write(self, data):
        if self.tell() > 3_000_000 and not hasattr(self, "has_failed"):
            self.has_failed = True
            raise KeyboardInterrupt
        return super().write(data)


class TestAFailedWriteLeavesTheFileAsItWas:
    @not_on_windows
    def test_a_full_disk(self, path):
        run_function(fill_the_disk, str(path))

    @not_on_windows
    def test_ctrl_c(self, path):
        run_function(interrupt_writes, str(path))

    @pytest.mark.parametrize("size", [2_000_000, 9_000_000])
    def test_over_earlier_content(self, path, size):
        content = random.Random(0).randbytes(size)
        path.write_bytes(content)
        with io.BufferedRandom(FailingFile(path, "r+")) as file:
            assert file.read(100) == content[:100]
            with pytest.raises(KeyboardInterrupt):
                treepack.write(entry(1, 2_000_000), file)
            assert file.read(100) == content[100:200]
        assert path.read_bytes() == content


def test_frames_and_other_bytes_take_turns_in_a_buffered_file(path):
    path.write_bytes(b"." * 20_000)
    with open(path, "r+b") as file:
        file.write(file.read(2) + b"ab")
        size = treepack.write(entry(1), file)
        assert (file.read(3), file.seek(4), file.read(2)) == (b"...", 4, b"ab")
        assert (steps([treepack.read(file)]), file.tell()) == ([1], 6 + size)


def append_entries(path, first, size, count, file=None):
    for step in range(first, first + count):
        if file:
            treepack.write(entry(step, size), file)
        else:
            with open(path, "ab") as own:
                treepack.write(entry(step, size), own)


def append_from_threads(path, first, size, count):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda at: append_entries(path, at, size, count), [first, first + count]))


def run_processes(context, calls):
    processes = [multiprocessing.get_context(context).Process(target=call) for call in calls]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert {process.exitcode for process in processes} == {0}


def append_through_one_descriptor(path):
    for mode, size in itertools.product(["ab", "wb"], [100, 600_000]):
        with open(f"{path}.{mode}.{size}", mode) as file:
            append = functools.partial(append_entries, None, size=size, count=10, file=file)
            run_processes("fork", [functools.partial(append, it) for it in (0, 10, 20)])
        assert sorted(read_steps(file.name)) == list(range(30))


def kill_a_writer(path):
    with open(path, "ab") as file:
        if (child := os.fork()) == 0:
            append_entries(None, 0, 20_000_000, 10, file)
            os._exit(0)
        while not os.path.getsize(path):
            time.sleep(0.001)
        os.kill(child, signal.SIGKILL)
        append_entries(path, 77, 600_000, 1)
        os.waitpid(child, 0)
    with open(path, "rb") as file:
        assert steps(recover(file)[0])[-1] == 77


def hold_own_locks(path):
    import fcntl

    with open(path, "ab") as file:
        for lock, size in itertools.product([fcntl.flock, fcntl.lockf], [100, 600_000]):
            lock(file, fcntl.LOCK_EX)
            treepack.write(entry(size, size), file)
            if (child := os.fork()) == 0:
                with open(path, "ab") as other, pytest.raises(BlockingIOError):
                    lock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            lock(file, fcntl.LOCK_UN)
    assert read_steps(path) == [100, 600_000] * 2


def count_writes_under_own_lock(path):
    import fcntl

    class Counting(io.FileIO):
        count = 0

        def write(self, data):
            self.count += 1
            return super().write(data)

    with Counting(path, "ab") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        treepack.write(entry(0, 600_000), file)
    assert (file.count, read_steps(path)) == (1, [0])


def append_under_a_reader_s_lock(path):
    import fcntl

    with open(path, "a+b") as file:
        fcntl.lockf(file, fcntl.LOCK_SH)
        calls = [functools.partial(append_entries, path, it, 800_000, 10) for it in (0, 10, 20)]
        run_processes("fork", calls)
    assert sorted(read_steps(path)) == list(range(30))


def kill_a_writer_that_has_forked(path):
    class Forking(io.FileIO):
        def write(self, data):
            if os.fork() == 0:
                os.close(release)
                os.read(wait, 1)
            os._exit(0)

    wait, release = os.pipe()
    if (child := os.fork()) == 0:
        treepack.write(entry(0, 600_000), Forking(path, "ab"))
    os.waitpid(child, 0)
    signal.alarm(20)
    append_entries(path, 1, 10, 1)
    assert read_steps(path) == [1]


class TestManyWriters:
    @pytest.mark.parametrize(("size", "count"), [(30_000, 100), (600_000, 6)])
    def test_processes_with_threads_append_to_one_file(self, path, size, count):
        firsts = range(0, 6 * count, 2 * count)
        calls = [functools.partial(append_from_threads, path, it, size, count) for it in firsts]
        run_processes("spawn", calls)
        assert sorted(read_steps(path)) == list(range(6 * count))

    @linux_only
    @pytest.mark.parametrize(
        "scenario",
        [
            append_through_one_descriptor,
            kill_a_writer,
            kill_a_writer_that_has_forked,
            hold_own_locks,
            count_writes_under_own_lock,
            append_under_a_reader_s_lock,
        ],
    )
    def test_forks_kills_and_the_program_s_own_locks(self, path, scenario):
        run_function(scenario, str(path))

    def test_threads_share_a_socket(self):
        left, right = socket.socketpair()
        with left, right, ThreadPoolExecutor(4) as pool:
            for first in range(0, 20, 5):
                pool.submit(append_entries, None, first, 400_000, 5, left)
            right.settimeout(20)
            try:
                assert sorted(steps(treepack.read(right) for _ in range(20))) == list(range(20))
            finally:
                right.close()

    def test_a_blocked_stream_holds_up_no_other(self, path):
        left, right = socket.socketpair()
        with left, right:
            blocked = threading.Thread(target=treepack.write, args=(entry(1, 5_000_000), left))
            blocked.start()
            right.recv(1, socket.MSG_PEEK)
            append_entries(path, 2, 10, 1)
            assert steps([treepack.read(right)]) + read_steps(path) == [1, 2]
            blocked.join()

    def test_a_write_inside_a_write_is_refused(self):
        class Reentrant(io.BytesIO):
            def write(self, data):
                return treepack.write(1, self)

        with pytest.raises(RuntimeError, match="in the middle of this thread's write"):
            treepack.write(1, Reentrant())
