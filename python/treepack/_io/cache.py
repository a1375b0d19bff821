"""A folder of local copies of remote objects, which the processes of a machine share.

A copy's name is a hash of its URL and version, so an object that changes gets a new copy. It is
downloaded as `NAME.partial` under that name's lock, and renamed once whole. Its time of
modification is that of its last use. The folder has no other state, so a kill can damage nothing.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable
from typing import TypeVar

from treepack._io import atomic, locks, stores
from treepack._io.paths import Path, Url, resolve
from treepack._io.stores import Stat
from treepack._options import checked_integer

_Result = TypeVar("_Result")

# No other file in the folder is counted or removed.
_OWN_FILE = re.compile(r"[0-9a-f]{32}\.tpk-copy(\.partial)?")
# Names that start alike share a lock file, so that the number of those is bounded.
_LOCK_DIGITS = 3
# How many requests one download runs side by side.
_WIDTH = 4
_POLL_SECONDS = 0.01


class Cache:
    def __init__(self, folder: Path | None, max_bytes: int | None) -> None:
        if max_bytes is not None:
            max_bytes = checked_integer("cache_bytes", max_bytes, 1)
        if folder is not None:
            folder = resolve(folder, "cache=", "a folder")
            if isinstance(folder, Url):
                raise ValueError(f"cache is a local folder, not {folder!r}")
            folder = os.path.abspath(folder)
        self._given_folder, self.max_bytes = folder, max_bytes
        self._folder: str | None = None

    def __reduce__(self) -> tuple[object, ...]:
        # On another machine, the default folder is another.
        return Cache, (self._given_folder, self.max_bytes)

    # Not a `cached_property`, whose lock a fork can inherit from a thread that fetches ahead.
    @property
    def folder(self) -> str:
        if self._folder is None:
            home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
            # Threads find their locks by path, so a folder must have only one.
            self._folder = os.path.realpath(self._given_folder or os.path.join(home, "treepack"))
        return self._folder

    def path_of(self, url: Url, version: Stat) -> str:
        name = hashlib.shake_128(ascii((str(url), *version)).encode()).hexdigest(16)
        return os.path.join(self.folder, f"{name}.tpk-copy")

    def use(self, url: Url, version: Stat, open_copy: Callable[[str], _Result]) -> _Result:
        """Call `open_copy` on the path of the object's copy, which is fetched if it is missing."""
        path = self.path_of(url, version)

        def fetch_and_open() -> _Result:
            # Another process may have fetched it while this one waited for the lock.
            if not os.path.exists(path):
                self._fetch(url, version, path)
            return open_copy(path)

        try:
            with contextlib.suppress(FileNotFoundError):
                os.utime(path)
                return open_copy(path)
            self._make_folders()
            return locks.holding(self._lock_of(path), fetch_and_open)
        except OSError as error:
            if not error.errno or error.filename == url:
                raise
            cause = f"{error.strerror}, in the cache {self.folder!r}"
            raise OSError(error.errno, cause, str(url)) from None

    def discard(self, url: Url, version: Stat) -> None:
        path = self.path_of(url, version)
        self._make_folders()
        locks.holding(self._lock_of(path), functools.partial(_remove, path))

    def limit(self) -> int:
        """How many bytes the cache may hold now."""
        self._make_folders()
        return self._limit(self._files())

    def _limit(self, files: list[tuple[int, int, str]]) -> int:
        # A partial file is sparse, so the room that it will take still counts as free.
        whole = sum(size for _, size, path in files if not path.endswith(".partial"))
        room = shutil.disk_usage(self.folder).free + whole
        return room // 2 if self.max_bytes is None else min(self.max_bytes, room)

    def _make_folders(self) -> None:
        os.makedirs(self.folder, 0o700, exist_ok=True)
        os.makedirs(os.path.join(self.folder, "tpk-locks"), exist_ok=True)

    def _lock_of(self, path: str) -> str:
        return os.path.join(self.folder, "tpk-locks", os.path.basename(path)[:_LOCK_DIGITS])

    def _fetch(self, url: Url, version: Stat, path: str) -> None:
        partial, room_lock = f"{path}.partial", os.path.join(self.folder, "tpk-locks", "room")
        try:
            _remove(partial)
            while not locks.holding(room_lock, lambda: self._reserve(partial, version.size)):
                time.sleep(_POLL_SECONDS)
            stores.download(url, version, partial, _WIDTH)
            # Under the lock, so that no count of the folder's size misses the file.
            locks.holding(room_lock, lambda: os.replace(partial, path))
        finally:
            _remove(partial)

    def _reserve(self, partial: str, size: int) -> bool:
        """Evict until `size` more bytes fit, and create the file `partial` with that size.

        Returns false if the room is taken by downloads that are still running.
        """
        files = self._files()
        excess = sum(size for _, size, _ in files) + size - self._limit(files)
        must_wait = False
        for _, own_size, path in sorted(files):
            if excess <= 0:
                break
            # Windows may refuse to remove a file that another process has mapped.
            with contextlib.suppress(PermissionError):
                if (lock := self._lock_of(path)) == self._lock_of(partial):
                    _remove(path)
                elif not locks.if_free(lock, functools.partial(_remove, path)):
                    must_wait = True
                    continue
                excess -= own_size
        if excess > 0 and must_wait:
            return False
        with open(partial, "xb") as file:
            file.truncate(size)
        return True

    def _files(self) -> list[tuple[int, int, str]]:
        """The time of last use, the size and the path of each copy, whole or partial."""
        files = []
        with os.scandir(self.folder) as entries:
            for entry in entries:
                if _OWN_FILE.fullmatch(entry.name):
                    with contextlib.suppress(FileNotFoundError):
                        status = entry.stat()
                        files.append((status.st_mtime_ns, status.st_size, entry.path))
        return files


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        atomic.remove(path)
