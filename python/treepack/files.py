"""Files of one frame: replaced atomically, and read through a map."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal

from treepack import _native
from treepack.codec import unpack
from treepack.errors import UnpackError
from treepack.streams import _writer

__all__ = ["load", "save"]

_Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]

# A file that is being saved is sent on to the disk in steps of this size.
_WRITEBACK = 8 << 20
_SYNC_FILE_RANGE_WRITE = 2


def save(
    tree: Any,
    path: _Path,
    *,
    checksum: bool = False,
    compress: Literal["lz4", "zstd"] | None = None,
    stream: Any = None,
) -> None:
    """Write `tree` to a file, as one frame. The options are those of `pack`.

    The file is replaced in one step, once the new one is on disk. Whatever goes wrong, the old file
    stays whole, and arrays loaded from it stay valid.
    """
    path = _checked_path(path, "save(tree, path)", "write")
    plan = _native.Plan(tree, checksum=checksum, compress=compress, stream=stream)
    with _replacing(path) as put:
        plan.write_to(put)


def load(
    path: _Path,
    *,
    copy: bool = False,
    device: str = "cpu",
    stream: Any = None,
    trusted: bool = False,
    context: Any = None,
    max_size: int | None = None,
) -> Any:
    """The tree in a file of one frame. The options are those of `unpack`.

    Arrays are writable views of a copy-on-write map: their pages are read when first touched, and
    writing to them never changes the file.
    """
    # A frame's header holds zeros, and no path does.
    if isinstance(path, bytes) and b"\0" in path:
        raise TypeError("load(path) takes a path; for a frame in memory, use unpack")
    path = _checked_path(path, "load(path)", "read")
    try:
        return unpack(
            _only_frame(_map(path, writable=True)),
            copy=copy,
            device=device,
            stream=stream,
            trusted=trusted,
            context=context,
            max_size=max_size,
        )
    except UnpackError as error:
        error.add_note(f"in the file {path!r}")
        raise


def _checked_path(path: _Path, call: str, for_streams: str) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        found = type(path).__name__
        raise TypeError(f"{call} takes a path, not {found}; for an open file, use {for_streams}")
    return os.fsdecode(path)


def _regular_file(path: str, for_streams: str) -> os.stat_result:
    """The status of `path`. Opening a FIFO would block, and replacing a device would destroy it."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, f"Not a regular file (open it and use {for_streams})", path)
    return status


def _map(path: str, *, writable: bool) -> memoryview:
    if _regular_file(path, "treepack.read").st_size == 0:
        raise UnpackError("the file is empty")
    return memoryview(_native.map_file(path, writable))


def _only_frame(content: memoryview) -> memoryview:
    rest = content[_native.frame_length(content[: _native.HEADER_SIZE]) :]
    if not rest:
        return content
    try:
        _native.frame_length(rest[: _native.HEADER_SIZE])
    except UnpackError:
        raise UnpackError(
            f"the frame is followed by {len(rest)} bytes that are not a frame; "
            "to get the frame alone, open the file and use read"
        ) from None
    raise UnpackError("the file holds several frames; open it and use iter_read")


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[Callable[[memoryview], None]]:
    """A function that writes to a new file, which becomes `path` if the block finishes."""
    try:
        mode = stat.S_IMODE(_regular_file(path, "treepack.write").st_mode)
    except FileNotFoundError:
        mode = None
    if not os.path.basename(path):
        raise FileNotFoundError(errno.ENOENT, "The path names no file", path)
    # A link keeps pointing at the file, as it would after open().
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    draft = os.path.join(folder, f".{name[:48]}.{os.urandom(6).hex()}.tmp")
    # A private file must not be readable while it is a draft either.
    opener = functools.partial(os.open, mode=0o666 if mode is None else mode)
    try:
        with _EagerFile(draft, "xb", opener=opener) as file:
            yield _writer(file)
            if mode is not None:
                os.chmod(draft, mode)
            os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        if isinstance(error, OSError) and error.errno and error.filename in (None, draft):
            raise OSError(error.errno, error.strerror, path) from None
        raise
    _sync_folder(folder)


class _EagerFile(io.FileIO):
    """A new file that the disk starts on while it is being written, so that its sync is short."""

    _written = 0

    def write(self, data: Any, /) -> int:
        start = self._written // _WRITEBACK * _WRITEBACK
        count = super().write(data)
        self._written += count
        end = self._written // _WRITEBACK * _WRITEBACK
        if sys.platform == "linux" and end > start:
            # Only a hint: fsync reports any failure.
            span = ctypes.c_int64(start), ctypes.c_int64(end - start)
            _libc().sync_file_range(self.fileno(), *span, _SYNC_FILE_RANGE_WRITE)
        return count


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _sync_folder(folder: str) -> None:
    """Make a rename outlive a power cut. Windows and some network file systems cannot."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
