"""Replacing a file in one step, once its new content is on disk."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import io
import os
import stat
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from treepack import _native
from treepack._io.sources import stat_regular_file

_Result = TypeVar("_Result")

# A file that is being saved is sent on to the disk in steps of this size.
_WRITEBACK = 8 << 20
# It gets no further ahead of the disk than this.
_AHEAD = 8 * _WRITEBACK
_START_WRITING, _WAIT_AND_WRITE = 2, 3
# From Windows, some network file systems, and a folder that may be written but not read.
_CANNOT_SYNC = errno.EACCES, errno.EPERM, errno.EINVAL, errno.EBADF, errno.ENOTSUP, errno.ENOSYS


def replace(path: str, write: Callable[[io.FileIO], _Result]) -> _Result:
    """Have `write` fill a new file, which then becomes `path`.

    It takes a function because an interrupt can strike between a context manager's steps.
    """
    try:
        old = stat_regular_file(path, "treepack.write")
    except FileNotFoundError:
        old = None
    else:
        check_writable(path)
    if not os.path.basename(path):
        raise FileNotFoundError(errno.ENOENT, "The path names no file", path)
    # A link keeps pointing at the file, as it would after open().
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    draft = os.path.join(folder, f".{name[:48]}.{os.urandom(6).hex()}.tmp")
    try:
        # A private file must not be readable while it is a draft either.
        with _create(draft, 0o666 if old is None else stat.S_IMODE(old.st_mode)) as file:
            result = write(file)
            if old is not None:
                _inherit(file.fileno(), old)
            _settle(file, draft)
        _rename(draft, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        if (
            isinstance(error, OSError)
            and error.errno
            and (error.filename2 or error.filename) in (None, draft, target)
        ):
            raise OSError(error.errno, error.strerror, path) from None
        raise
    sync_folder(folder)
    return result


def check_writable(path: str) -> None:
    """A rename would replace a read-only file. Root may write to any, so its mode counts too."""
    allowed = os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids)
    if not allowed or not os.stat(path).st_mode & 0o222:
        raise PermissionError(errno.EACCES, "The file is read-only", path)


def _rename(draft: str, target: str) -> None:
    try:
        os.replace(draft, target)
    except PermissionError:
        # Windows lets a mapped file be renamed, but not replaced. A read-only one must stay.
        if sys.platform != "win32" or not os.access(target, os.W_OK):
            raise
        old = f"{draft}.old"
        try:
            os.rename(target, old)
            os.rename(draft, target)
        finally:
            with contextlib.suppress(OSError):
                remove(old) if os.path.exists(target) else os.rename(old, target)


def remove(path: str) -> None:
    """Windows removes a mapped file only this way, and only once its last map is gone."""
    if sys.platform == "win32":
        os.close(os.open(path, os.O_RDONLY | os.O_TEMPORARY))
    else:
        os.unlink(path)


def _create(draft: str, mode: int) -> _EagerFile:
    """A file with no name, which a kill cannot leave behind, or failing that the file `draft`."""
    # It gets its name through /proc, which a process may be denied after `setuid`.
    if sys.platform == "linux" and os.access("/proc/self/fd", os.X_OK):
        with contextlib.suppress(OSError):
            opener = functools.partial(_native.nameless_file, mode=mode)
            return _EagerFile(os.path.dirname(draft), "wb", opener=opener)
    return _EagerFile(draft, "xb", opener=functools.partial(os.open, mode=mode))


def _settle(file: _EagerFile, draft: str) -> None:
    """Put what `_create` gave on the disk, under the name `draft`."""
    file.sync()
    if file.name != draft:
        # Given a folder's descriptor, which an absolute path ignores, it follows links.
        os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno())


def _inherit(descriptor: int, old: os.stat_result) -> None:
    """Take over the owner, the group and the permissions, each where that is allowed."""
    if sys.platform != "win32":
        for owner, group in (-1, old.st_gid), (old.st_uid, -1):
            with contextlib.suppress(OSError):
                os.chown(descriptor, owner, group)
        with contextlib.suppress(OSError):
            os.chmod(descriptor, stat.S_IMODE(old.st_mode))


class _EagerFile(io.FileIO):
    """A new file that the disk starts on while it is being written, so that its sync is short."""

    _written = 0

    def write(self, data: Any, /) -> int:
        start = self._written // _WRITEBACK * _WRITEBACK
        count = super().write(data)
        self._written += count
        end = self._written // _WRITEBACK * _WRITEBACK
        if sys.platform == "linux" and end > start:
            self._sync_range(start, end, _START_WRITING)
            if start >= _AHEAD:
                self._sync_range(start - _AHEAD, end - _AHEAD, _WAIT_AND_WRITE)
        return count

    def sync(self) -> None:
        """Nothing interrupts a sync, so a long one is left to a thread, and that is waited for."""
        descriptor, failures = self.fileno(), []

        def sync() -> None:
            try:
                os.fsync(descriptor)
            except OSError as error:
                failures.append(error)

        if self._written > _AHEAD:
            with contextlib.suppress(RuntimeError):  # There may be no thread to be had.
                thread = threading.Thread(target=sync, daemon=True)
                thread.start()
                thread.join()
                if failures:
                    raise failures[0]
                return
        os.fsync(descriptor)

    def _sync_range(self, start: int, end: int, flags: int) -> None:
        span = ctypes.c_int64(start), ctypes.c_int64(end - start)
        failed = _libc().sync_file_range(self.fileno(), *span, flags)
        # A wait takes the report of a failed write away from fsync. The rest is only a hint.
        if failed and (code := ctypes.get_errno()) in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise OSError(code, os.strerror(code))


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def make_folders(folder: str) -> None:
    """As `os.makedirs`, and what it makes outlives a power cut. `folder` is absolute."""
    parent = os.path.dirname(folder)
    if parent != folder and not os.path.isdir(folder):
        make_folders(parent)
        os.makedirs(folder, exist_ok=True)
        sync_folder(parent)


def sync_folder(folder: str) -> None:
    """Make a rename outlive a power cut, where the system can."""
    opened: list[int] = []
    try:
        # With no bytecode between opening it and noting it, an interrupt cannot leak it.
        opened.extend(map(os.open, [folder], [os.O_RDONLY]))
        os.fsync(opened[0])
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            if error.errno:
                error.filename = folder
            raise
    finally:
        if opened:
            os.close(opened[0])
