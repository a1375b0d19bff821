"""Writing a frame to a stream: one writer at a time, and to a file all of it or none."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import os
import stat
import sys
from collections.abc import Callable
from typing import Any

from treepack import _native
from treepack._io.stream_kinds import CHUNK, is_seekable

# A frame up to this size goes out in one write.
_ONE_WRITE = 1 << 20
# The most that Linux writes at once.
_LARGEST_WRITE = 0x7FFF_F000
_BUFFERED_FILES = io.BufferedWriter, io.BufferedRandom


def write_frame(plan: _native.Plan, file: Any) -> int:
    raw = getattr(file, "raw", file)
    descriptor, write = None, _write_to_stream
    if isinstance(raw, io.FileIO):
        descriptor, write = raw.fileno(), _write_to_file
        if sys.platform == "win32":
            import msvcrt

            descriptor = msvcrt.get_osfhandle(descriptor)
    elif sys.platform != "win32" and hasattr(file, "sendall") and hasattr(file, "fileno"):
        descriptor = file.fileno()
    call = functools.partial(write, plan, file)
    return _native.with_stream_lock(file, descriptor, plan.size > _ONE_WRITE, call)


def writer(file: Any, chunk_size: int = CHUNK) -> Callable[[memoryview], None]:
    """A function that writes all of a view, however little `file` takes at a time."""
    write_some = file.send if hasattr(file, "sendall") else file.write

    def put(data: memoryview) -> None:
        while data:
            chunk = data[:chunk_size]
            size, count = len(chunk), write_some(chunk)
            # Outside `io`, a write method that takes everything often returns nothing.
            if count is None and not isinstance(file, io.RawIOBase):
                count = size
            if not count:
                raise BlockingIOError(errno.EAGAIN, "write needs a blocking stream")
            data = data[count:]

    return put


def _write_to_stream(plan: _native.Plan, file: Any, is_locked: bool) -> int:
    # Any stream but a socket may keep what it is given, so it gets copies.
    size = plan.write_to(writer(file), _ONE_WRITE, hasattr(file, "sendmsg"))
    # Someone is waiting at the other end of a stream that cannot seek.
    if isinstance(file, io.IOBase) and not is_seekable(file):
        # An upload to a cloud store can neither seek nor flush.
        with contextlib.suppress(io.UnsupportedOperation, NotImplementedError):
            file.flush()
    return size


def _write_to_file(plan: _native.Plan, file: Any, is_locked: bool) -> int:
    # With no lock, only a single write keeps other processes out of the frame.
    raw, whole = getattr(file, "raw", file), _ONE_WRITE if is_locked else _LARGEST_WRITE
    file.flush()
    status = os.fstat(raw.fileno())
    if not stat.S_ISREG(status.st_mode):
        return _write_and_flush(plan, file, whole)
    position, overwritten = raw.tell(), b""
    try:
        if position < status.st_size and "a" not in raw.mode and raw.readable():
            with open(raw.fileno(), "rb", closefd=False) as reader:
                overwritten = reader.read(min(plan.size, status.st_size - position))
            raw.seek(position)
        return _write_and_flush(plan, file, whole)
    except BaseException:
        with contextlib.suppress(OSError):
            # A wrapper's buffer may still hold some of the frame.
            file.flush()
        with contextlib.suppress(OSError):
            # If it has grown by more than the frame, a writer that takes no lock has added to it.
            if 0 < os.fstat(raw.fileno()).st_size - status.st_size <= plan.size:
                raw.truncate(status.st_size)
            raw.seek(position)
            writer(raw)(memoryview(overwritten))
            file.seek(position)
        raise


def _write_and_flush(plan: _native.Plan, file: Any, whole: int) -> int:
    """It goes around Python's own buffer, which would keep the rest of a write that fails."""
    target = file.raw if type(file) in _BUFFERED_FILES else file
    size = plan.write_to(writer(target, max(whole, CHUNK)), whole, type(target) is io.FileIO)
    if target is file:
        file.flush()
    elif type(file) is io.BufferedRandom:
        # It remembers its position, and this makes it ask again.
        file.tell()
    return size
