"""Replacing a file atomically: write a temporary file, sync it to disk, and rename it."""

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
import time
from collections.abc import Callable
from typing import Any, TypeVar

from treepack import _native
from treepack._io.sources import stat_regular_file

_Result = TypeVar("_Result")

# While a file is being written, writeback to the disk is started in steps of this size.
_WRITEBACK_STEP = 8 << 20
# Writing pauses when this many bytes have not yet reached the disk.
_MAX_UNWRITTEN = 8 * _WRITEBACK_STEP
# Flags of Linux's `sync_file_range`.
_START_WRITING, _WAIT_AND_WRITE = 2, 3
# The errors that mean a folder cannot be synced at all: on Windows, on some network file systems,
# or if the folder is writable but not readable.
_CANNOT_SYNC = errno.EACCES, errno.EPERM, errno.EINVAL, errno.EBADF, errno.ENOTSUP, errno.ENOSYS
# On Windows, wait about five seconds for a busy file. Another process may be syncing it to disk.
_BUSY_TRIES, _BUSY_PAUSE = 1000, 0.005


def replace(path: str, write: Callable[[io.FileIO], _Result]) -> _Result:
    """Call `write` to fill a temporary file, and then rename that file to `path`.

    This is not a context manager, because a Ctrl-C between `__enter__` and the `with` block would
    skip the cleanup.
    """
    try:
        old = stat_regular_file(path, "treepack.write")
    except FileNotFoundError:
        old = None
    else:
        check_writable(path)
    if not os.path.basename(path):
        raise FileNotFoundError(errno.ENOENT, "The path names no file", path)
    # Replace the target of a symlink and not the link itself, as writing with open() would.
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    temp_path = os.path.join(folder, f".{name[:48]}.{os.urandom(6).hex()}.tmp")
    try:
        # Use the old file's mode from the start, so that private content is never readable.
        with create_temporary(
            temp_path, 0o666 if old is None else stat.S_IMODE(old.st_mode)
        ) as file:
            result = write(file)
            if old is not None:
                _copy_ownership(file.fileno(), old)
            sync_and_link(file, temp_path)
        _rename(temp_path, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temp_path)
        if (
            isinstance(error, OSError)
            and error.errno
            and (error.filename2 or error.filename) in (None, temp_path, target)
        ):
            raise OSError(error.errno, error.strerror, path) from None
        raise
    sync_folder(folder)
    return result


def check_writable(path: str) -> None:
    """Refuse a read-only file, which a rename would replace regardless.

    The mode bits are checked too, because `os.access` lets root write to any file.
    """
    allowed = os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids)
    if not allowed or not os.stat(path).st_mode & 0o222:
        raise PermissionError(errno.EACCES, "The file is read-only", path)


def _rename(temp_path: str, target: str) -> None:
    try:
        os.replace(temp_path, target)
    except PermissionError:
        # Windows lets a mapped file be renamed, but not replaced, so move it aside first. If the
        # error was for a read-only file, that file must not be replaced.
        if sys.platform != "win32" or not os.access(target, os.W_OK):
            raise
        old = f"{temp_path}.old"
        try:
            os.rename(target, old)
            os.rename(temp_path, target)
        finally:
            with contextlib.suppress(OSError):
                remove(old) if os.path.exists(target) else os.rename(old, target)


def remove(path: str) -> None:
    """Delete a file. Windows deletes a mapped file only with `O_TEMPORARY`, once it is unmapped."""
    if sys.platform == "win32":
        once_free(lambda: os.close(os.open(path, os.O_RDONLY | os.O_TEMPORARY)))
    else:
        os.unlink(path)


def once_free(call: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call `call` on a file that another process may be using for a moment.

    Windows refuses to rename or remove a file that is open, and to open one that is being removed.
    It has no call that waits for that to end.
    """
    if sys.platform == "win32":
        for _ in range(_BUSY_TRIES):
            with contextlib.suppress(PermissionError):
                return call(*arguments)
            time.sleep(_BUSY_PAUSE)
    return call(*arguments)


def create_temporary(temp_path: str, mode: int) -> WritebackFile:
    """Create an unnamed file (`O_TMPFILE`), which a killed process cannot leave behind.

    Where that is not possible, create the file `temp_path`.
    """
    # The file is later linked through /proc, to which a process can lose access after `setuid`.
    if sys.platform == "linux" and os.access("/proc/self/fd", os.X_OK):
        with contextlib.suppress(OSError):
            opener = functools.partial(_native.nameless_file, mode=mode)
            return WritebackFile(os.path.dirname(temp_path), "wb", opener=opener)
    return WritebackFile(temp_path, "xb", opener=functools.partial(os.open, mode=mode))


def sync_and_link(file: WritebackFile, temp_path: str) -> None:
    """Sync a file from `create_temporary`, and name it `temp_path` if it has no name yet."""
    file.sync()
    if file.name != temp_path:
        # Passing any `src_dir_fd` makes `os.link` use `linkat`, which follows the symlink in /proc.
        # The descriptor itself is ignored, because the path is absolute.
        os.link(f"/proc/self/fd/{file.fileno()}", temp_path, src_dir_fd=file.fileno())


def _copy_ownership(descriptor: int, old: os.stat_result) -> None:
    """Copy the old file's owner, group and permissions, as far as this process is allowed to."""
    if sys.platform != "win32":
        for owner, group in (-1, old.st_gid), (old.st_uid, -1):
            with contextlib.suppress(OSError):
                os.chown(descriptor, owner, group)
        with contextlib.suppress(OSError):
            os.chmod(descriptor, stat.S_IMODE(old.st_mode))


class WritebackFile(io.FileIO):
    """A new file whose writeback starts while it is being written, so the last sync is short."""

    _written = 0

    def write(self, data: Any, /) -> int:
        start = self._written // _WRITEBACK_STEP * _WRITEBACK_STEP
        count = super().write(data)
        self._written += count
        end = self._written // _WRITEBACK_STEP * _WRITEBACK_STEP
        if sys.platform == "linux" and end > start:
            self._sync_range(start, end, _START_WRITING)
            if start >= _MAX_UNWRITTEN:
                self._sync_range(start - _MAX_UNWRITTEN, end - _MAX_UNWRITTEN, _WAIT_AND_WRITE)
        return count

    def sync(self) -> None:
        """Ctrl-C cannot interrupt `fsync`, so a large file is synced on another thread."""
        descriptor, failures = self.fileno(), []

        def sync() -> None:
            try:
                os.fsync(descriptor)
            except OSError as error:
                failures.append(error)

        if self._written > _MAX_UNWRITTEN:
            with contextlib.suppress(RuntimeError):  # If no thread can start, sync here.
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
        # Once this call has reported a failed write, `fsync` will not, so raise it here. Other
        # errors do not matter, because the call is only a hint.
        if failed and (code := ctypes.get_errno()) in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise OSError(code, os.strerror(code))


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def make_folders(folder: str) -> None:
    """`os.makedirs` for an absolute path, which also syncs so that the folders survive a crash."""
    parent = os.path.dirname(folder)
    if parent != folder and not os.path.isdir(folder):
        make_folders(parent)
        os.makedirs(folder, exist_ok=True)
        sync_folder(parent)


def sync_folder(folder: str) -> None:
    """Sync a folder so that renames in it survive a power cut, if the system supports that."""
    opened: list[int] = []
    try:
        # No bytecode runs between opening the descriptor and storing it, so Ctrl-C cannot leak it.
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
