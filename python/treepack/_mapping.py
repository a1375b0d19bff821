"""The content of a file that is read in place."""

from __future__ import annotations

import errno
import os
import stat

from treepack import _native
from treepack.errors import UnpackError


def regular_file(path: str, for_streams: str) -> os.stat_result:
    """The status of `path`. Opening a FIFO would block, and replacing a device would destroy it."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, f"Not a regular file (open it and use {for_streams})", path)
    return status


def content(path: str, *, writable: bool) -> memoryview:
    if regular_file(path, "treepack.read").st_size == 0:
        raise UnpackError("the file is empty")
    return memoryview(_native.map_file(path, writable))


def only_frame(path: str, *, writable: bool) -> memoryview:
    whole = content(path, writable=writable)
    rest = whole[_native.frame_length(whole[: _native.HEADER_SIZE]) :]
    if not rest:
        return whole
    try:
        _native.frame_length(rest[: _native.HEADER_SIZE])
    except UnpackError:
        raise UnpackError(
            f"the frame is followed by {len(rest)} bytes that are not a frame; "
            "to get the frame alone, open the file and use read"
        ) from None
    raise UnpackError("the file holds several frames; open it and use iter_read")
