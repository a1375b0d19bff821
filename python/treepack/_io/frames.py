"""The frames of a file."""

from __future__ import annotations

import errno
import os
import stat

from treepack import _native
from treepack._native import HEADER_SIZE, Frame
from treepack.errors import UnpackError


def read_only_frame(path: str, max_size: int | None = None) -> Frame:
    """The frame that is all of a file, read into memory of its own and checked."""
    _check_not_empty(path)
    frame, rest_size, rest = Frame.read(path, max_size)
    _check_nothing_follows(rest_size, rest)
    return frame


class MappedFile:
    """A file that is read in place, and an iterator over its frames.

    A `guarded` map turns to zeros if the file is cut short, where another would kill the process.
    """

    def __init__(self, path: str, *, writable: bool = False, guarded: bool = False) -> None:
        _check_not_empty(path)
        self.content, self.offset = memoryview(_native.map_file(path, writable, guarded)), 0

    def __iter__(self) -> MappedFile:
        return self

    def __next__(self) -> Frame:
        if not (rest := self.content[self.offset :]):
            raise StopIteration
        size = Frame.measure(rest)
        if len(rest) < size:
            raise UnpackError(
                f"the frame is truncated: the file ends after {len(rest)} of its {size} bytes"
            )
        frame = Frame(rest[:size])
        self.offset += size
        return frame

    def only_frame(self) -> Frame:
        # The file may have been emptied just before it was mapped.
        if (frame := next(self, None)) is None:
            raise UnpackError("the file is empty")
        rest = self.content[self.offset :]
        _check_nothing_follows(len(rest), rest[:HEADER_SIZE])
        return frame


def _check_not_empty(path: str) -> None:
    if regular_file(path, "treepack.read").st_size == 0:
        raise UnpackError("the file is empty")


def _check_nothing_follows(size: int, start: bytes | memoryview) -> None:
    if not size:
        return
    try:
        Frame.measure(start)
    except UnpackError:
        raise UnpackError(
            f"the frame is followed by {size} bytes that are not a frame; "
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
