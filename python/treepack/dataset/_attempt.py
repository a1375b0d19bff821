"""One run of a writer for a part. If several run at once, the first one to finish wins.

Writers coordinate only through files. An attempt creates a marker when it starts, and turns that
marker into the part's manifest when it finishes. Removing an attempt's marker cancels it.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import time
from collections.abc import Iterable
from typing import NoReturn

from treepack._io import atomic
from treepack.dataset import _folder
from treepack.dataset._folder import Manifest, PartFiles
from treepack.errors import UnpackError

# A folder with fewer files than this is always listed. A larger one is listed only if this part has
# other attempts, because otherwise a job's time would be quadratic in its number of parts.
_SMALL_FOLDER = 256


class Attempt:
    def __init__(self, folder: str, name: str, overwrite: bool) -> None:
        self._folder, self._name, self._overwrite = folder, name, overwrite
        self._id = os.urandom(6).hex()
        self.marker = self._path(_folder.marker_name(name, self._id))
        self._manifest = self._path(_folder.manifest_name(name))
        # The first attempt creates this file empty, and each later one appends a byte to it.
        self._counter = self._path(_folder.attempt_counter_name(name))
        # The part's files, as they were just before this attempt finished.
        self._files = PartFiles()
        if _folder.exists(self._manifest):
            if not overwrite:
                raise already_finished_error(self._name, self._manifest)
            atomic.check_writable(self._manifest)
        atomic.make_folders(folder)
        self._is_first = atomic.once_free(self._count_attempt)
        # List the others before creating the marker, so that no two attempts cancel each other.
        others = self._find_others()
        with open(self.marker, "xb"):
            pass
        # If a power cut lost the marker, the dataset would seem complete without this part.
        atomic.sync_folder(folder)
        if spare := spare_attempts(others):
            self._remove_attempts(others, spare)

    def shard_path(self, number: int) -> str:
        return self._path(_folder.shard_name(self._name, self._id, number))

    def store_shards(self, count: int) -> None:
        """The first `count` shards are finished. Here they are in their places already."""

    def check_is_running(self) -> None:
        """Raise an error if another attempt has cancelled this one by removing its marker."""
        if not _folder.exists(self.marker):
            self._raise_cancelled()

    @property
    def has_finished(self) -> bool:
        manifest = self._read_manifest()
        return manifest is not None and manifest.attempt == self._id

    def publish(
        self, rows: list[int], sizes: list[int], parts: int | None, summary: bytes | None
    ) -> None:
        """Finish the part, whose shards are on disk, by turning the marker into its manifest."""
        atomic.sync_folder(self._folder)
        self._files = self._find_others()
        others = self._files.unfinished
        manifest = Manifest(self._id, rows, sizes, parts, time.time_ns(), others, summary)
        # List our own shards too. With `overwrite`, another attempt can replace this one before
        # `clean_up` runs, and then they must be removed.
        self._files.shards[self._id] = set(range(len(rows)))
        try:
            with atomic.once_free(lambda: open(self.marker, "r+b")) as file:
                file.write(manifest.to_frame())
                file.truncate()
                os.fsync(file.fileno())
            rename = os.replace if self._overwrite else _link_if_absent
            atomic.once_free(rename, self.marker, self._manifest)
        except FileNotFoundError:
            self._raise_cancelled()
        except FileExistsError:
            # NFS can report EEXIST for a link that it has just made successfully.
            if not self.has_finished:
                self.withdraw()
                raise already_finished_error(self._name, self._manifest) from None

    def clean_up(self) -> None:
        """After `publish`, remove the files of the replaced part and of every other attempt."""
        atomic.sync_folder(self._folder)
        self._remove_attempts(self._files, {*self._files.unfinished, *self._files.shards})
        _remove([self.marker, self._counter])

    def withdraw(self) -> None:
        """Remove every trace of this attempt from the folder, unless it has finished."""
        if self.has_finished:
            return
        others = self._find_others()
        # The attempt that cancelled this one may be removing the same shards, so some can be gone.
        own = self._list().shards.get(self._id, ())
        _remove([*map(self.shard_path, own), self.marker])
        if not others.unfinished:
            _remove([self._counter])

    def _path(self, file: str) -> str:
        return os.path.join(self._folder, file)

    def _raise_cancelled(self) -> NoReturn:
        if not os.path.isdir(self._folder):
            raise FileNotFoundError(errno.ENOENT, "The folder was removed", self._folder) from None
        self.withdraw()
        raise cancelled_error(self._name, self._manifest) from None

    def _read_manifest(self) -> Manifest | None:
        with contextlib.suppress(UnpackError):
            return _folder.read_manifest(self._folder, self._name)
        return None

    def _count_attempt(self) -> bool:
        """Record this attempt in the counter file, and return whether it is the first."""
        try:
            with open(self._counter, "xb"):
                return True
        except FileExistsError:
            with open(self._counter, "ab") as file:
                file.write(b"+")
            return False

    def _is_alone(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return self._is_first and os.path.getsize(self._counter) == 0
        return False

    def _find_others(self) -> PartFiles:
        """The files of this part's other attempts, including the finished one."""
        with os.scandir(self._folder) as entries:
            files = [entry.name for entry in itertools.islice(entries, _SMALL_FOLDER)]
        if len(files) == _SMALL_FOLDER and self._is_alone():
            if not _folder.exists(self._manifest):
                return PartFiles()
            # Writers of layout 1 had no counter file, so their parts need the full listing.
            if (old := self._read_manifest()) and old.layout > 1:
                return PartFiles(shards={old.attempt: set(range(len(old.rows)))})
        part = self._list(files if len(files) < _SMALL_FOLDER else None)
        part.shards.pop(self._id, None)
        return PartFiles(
            [attempt for attempt in part.unfinished if attempt != self._id], part.shards
        )

    def _list(self, files: list[str] | None = None) -> PartFiles:
        files = os.listdir(self._folder) if files is None else files
        # A shard counts under its temporary name too, since that may be all that an attempt left.
        own = (file for file in map(_folder.final_name, files) if file.startswith(self._name))
        return _folder.parts(own).get(self._name, PartFiles())

    def _remove_attempts(self, part: PartFiles, attempts: Iterable[str]) -> None:
        """Remove the files of `attempts`, except the shards of one that has finished meanwhile."""
        attempts = set(attempts)
        # Remove the markers first, because an attempt without its marker can no longer finish.
        _remove(self._path(_folder.marker_name(self._name, attempt)) for attempt in attempts)
        if manifest := self._read_manifest():
            attempts.discard(manifest.attempt)
        elif _folder.exists(self._manifest):
            # The manifest is damaged, so we cannot tell which shards it lists. Keep them all.
            return
        for attempt in attempts:
            numbers = sorted(part.shards.get(attempt, ()), reverse=True)
            shards = [_folder.shard_name(self._name, attempt, number) for number in numbers]
            # Only the last shard can be unfinished. Windows cannot remove it while it is open, and
            # then its writer will discard it.
            if shards:
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    os.unlink(self._path(_folder.temporary_name(shards[0])))
            _remove(map(self._path, shards))


def spare_attempts(others: PartFiles) -> list[str]:
    """The attempts that a new one cancels: all except the one that got furthest.

    That one may still be running and nearly done. The rest would only fill the disk.
    """

    def progress(attempt: str) -> tuple[bool, int]:
        return attempt in others.unfinished, len(others.shards.get(attempt, ()))

    return sorted({*others.unfinished, *others.shards}, key=progress)[:-1]


def already_finished_error(name: str, manifest: str) -> FileExistsError:
    why = (
        f"The part {name!r} is finished already: give each writer a name of its own, "
        "or pass overwrite=True to replace it"
    )
    return FileExistsError(errno.EEXIST, why, str(manifest))


def cancelled_error(name: str, manifest: str) -> FileExistsError:
    why = f"Another writer has taken the name {name!r}: give each a name of its own"
    return FileExistsError(errno.EEXIST, why, str(manifest))


def _link_if_absent(source: str, target: str) -> None:
    """Give `source` the name `target`, or raise `FileExistsError` if that name is taken."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL):
            raise
        # This file system has no hard links, so check and rename, which is not atomic.
        if _folder.exists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target) from None
        os.rename(source, target)


def _remove(paths: Iterable[str]) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            atomic.remove(path)
