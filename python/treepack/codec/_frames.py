"""Splitting a file or a stream into frames."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable

from treepack import _native
from treepack._native import HEADER_SIZE, Frame
from treepack.errors import UnpackError

_NOTHING = memoryview(b"")


def next_frame(extend: Callable[[memoryview, int], memoryview], source: str) -> Frame | None:
    """None at a clean end. `extend(start, size)` reads on to `size` bytes, or as far as it can."""
    header = extend(_NOTHING, HEADER_SIZE)
    if not header:
        return None
    size = Frame.measure(header)
    data = extend(header, size)
    if len(data) < size:
        raise UnpackError(
            f"the frame is truncated: the {source} ends after {len(data)} of its {size} bytes"
        )
    return Frame(data)


class MappedFile:
    """A file that is read in place, and an iterator over its frames."""

    def __init__(self, path: str, *, writable: bool = False) -> None:
        if regular_file(path, "treepack.read").st_size == 0:
            raise UnpackError("the file is empty")
        self.content, self.offset = memoryview(_native.map_file(path, writable)), 0

    def __iter__(self) -> MappedFile:
        return self

    def __next__(self) -> Frame:
        frame = next_frame(lambda _, size: self.content[self.offset : self.offset + size], "file")
        if frame is None:
            raise StopIteration
        self.offset += frame.size
        return frame

    def only_frame(self) -> Frame:
        frame, rest = next(self), self.content[self.offset :]
        if not rest:
            return frame
        try:
            Frame.measure(rest[:HEADER_SIZE])
        except UnpackError:
            raise UnpackError(
                f"the frame is followed by {len(rest)} bytes that are not a frame; "
                "to get the frame alone, open the file and use read"
            ) from None
        raise UnpackError("the file holds several frames; open it and use iter_read")


def regular_file(path: str, for_streams: str) -> os.stat_result:
    """The status of `path`. Opening a FIFO would block, and replacing a device would destroy it."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, f"Not a regular file (open it and use {for_streams})", path)
    return status
