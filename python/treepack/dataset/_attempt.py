"""One writer's attempt at a part. Of those that run at once, the first to finish counts."""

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
from treepack.dataset._folder import Manifest, Part
from treepack.errors import UnpackError

# If each writer listed a larger folder, a job's time would grow with the square of its parts.
_ALWAYS_LISTED = 256


class Attempt:
    def __init__(self, folder: str, name: str, overwrite: bool) -> None:
        self._folder, self._name, self._overwrite = folder, name, overwrite
        self._id = os.urandom(6).hex()
        self.marker = self._path(_folder.marker_name(name, self._id))
        self._manifest = self._path(_folder.manifest_name(name))
        # An empty file while this is the only unfinished attempt that there has been.
        self._tally = self._path(_folder.tally_name(name))
        # The files of this name, as they were just before this attempt finished.
        self._files = Part()
        if _folder.exists(self._manifest):
            if not overwrite:
                raise self._already_finished()
            atomic.check_writable(self._manifest)
        atomic.make_folders(folder)
        self._is_first = self._sign_tally()
        # Before the marker is made, so that two attempts never each remove the other.
        others = self._find_others()
        with open(self.marker, "xb"):
            pass
        # Or a power cut could leave a folder that seems whole without this part.
        atomic.sync_folder(folder)
        self._keep_only_furthest(others)

    def shard_path(self, number: int) -> str:
        return self._path(_folder.shard_name(self._name, self._id, number))

    def check_is_running(self) -> None:
        """Another attempt removes this one's marker to end it."""
        if not _folder.exists(self.marker):
            self._lose()

    @property
    def has_finished(self) -> bool:
        manifest = self._read_manifest()
        return manifest is not None and manifest.attempt == self._id

    def publish(self, rows: list[int], sizes: list[int], parts: int | None) -> None:
        """Finish the part, whose shards are whole. The marker becomes its manifest in one step."""
        atomic.sync_folder(self._folder)
        self._files = self._find_others()
        manifest = Manifest(self._id, rows, sizes, parts, time.time_ns(), self._files.unfinished)
        # With `overwrite`, another attempt can replace this one before it has cleaned up.
        self._files.shards[self._id] = set(range(len(rows)))
        try:
            with open(self.marker, "r+b") as file:
                file.write(manifest.to_frame())
                file.truncate()
                os.fsync(file.fileno())
            (os.replace if self._overwrite else _link_new)(self.marker, self._manifest)
        except FileNotFoundError:
            self._lose()
        except FileExistsError:
            # NFS can report that of a link that it has just made.
            if not self.has_finished:
                self.withdraw()
                raise self._already_finished() from None

    def clean_up(self) -> None:
        """Once it has finished: remove the part that it replaced, and every other attempt."""
        atomic.sync_folder(self._folder)
        self._remove_attempts(self._files, {*self._files.unfinished, *self._files.shards})
        _remove([self.marker, self._tally])

    def withdraw(self) -> None:
        """Leave the folder as if this attempt, unless it has finished, had never begun."""
        if self.has_finished:
            return
        others = self._find_others()
        # Whoever ended this attempt may be removing the same shards, so some can be missing.
        own = self._list().shards.get(self._id, ())
        _remove([*map(self.shard_path, own), self.marker])
        if not others.unfinished:
            _remove([self._tally])

    def _path(self, file: str) -> str:
        return os.path.join(self._folder, file)

    def _already_finished(self) -> FileExistsError:
        why = (
            f"The part {self._name!r} is finished already: give each writer a name of its own, "
            "or pass overwrite=True to replace it"
        )
        return FileExistsError(errno.EEXIST, why, self._manifest)

    def _lose(self) -> NoReturn:
        if not os.path.isdir(self._folder):
            raise FileNotFoundError(errno.ENOENT, "The folder was removed", self._folder) from None
        self.withdraw()
        why = f"Another writer has taken the name {self._name!r}: give each a name of its own"
        raise FileExistsError(errno.EEXIST, why, self._manifest) from None

    def _read_manifest(self) -> Manifest | None:
        with contextlib.suppress(UnpackError):
            return _folder.read_manifest(self._folder, self._name)
        return None

    def _sign_tally(self) -> bool:
        """Returns whether this attempt is the first."""
        try:
            with open(self._tally, "xb"):
                return True
        except FileExistsError:
            with open(self._tally, "ab") as file:
                file.write(b"+")
            return False

    def _is_alone(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return self._is_first and os.path.getsize(self._tally) == 0
        return False

    def _find_others(self) -> Part:
        """The files of this name's other attempts, the finished one among them."""
        with os.scandir(self._folder) as entries:
            files = [entry.name for entry in itertools.islice(entries, _ALWAYS_LISTED)]
        if len(files) == _ALWAYS_LISTED and self._is_alone():
            if not _folder.exists(self._manifest):
                return Part()
            # A writer of layout 1 kept no tally.
            if (old := self._read_manifest()) and old.layout > 1:
                return Part(shards={old.attempt: set(range(len(old.rows)))})
        part = self._list(files if len(files) < _ALWAYS_LISTED else None)
        part.shards.pop(self._id, None)
        return Part([attempt for attempt in part.unfinished if attempt != self._id], part.shards)

    def _list(self, files: list[str] | None = None) -> Part:
        files = os.listdir(self._folder) if files is None else files
        own = (file for file in files if file.startswith(self._name))
        return _folder.parts(own).get(self._name, Part())

    def _keep_only_furthest(self, others: Part) -> None:
        """One other attempt may be running, and all but done. Any more would only fill the disk."""

        def progress(attempt: str) -> tuple[bool, int]:
            return attempt in others.unfinished, len(others.shards.get(attempt, ()))

        attempts = sorted({*others.unfinished, *others.shards}, key=progress)
        if len(attempts) > 1:
            self._remove_attempts(others, attempts[:-1])

    def _remove_attempts(self, part: Part, attempts: Iterable[str]) -> None:
        """Remove their files, but for the shards of one that turns out to have finished."""
        attempts = set(attempts)
        # Markers first: an attempt without its marker can no longer finish.
        _remove(self._path(_folder.marker_name(self._name, attempt)) for attempt in attempts)
        if manifest := self._read_manifest():
            attempts.discard(manifest.attempt)
        elif _folder.exists(self._manifest):
            # It is damaged, and any shard may be one of those that it lists.
            return
        for attempt in attempts:
            numbers = sorted(part.shards.get(attempt, ()), reverse=True)
            shards = [_folder.shard_name(self._name, attempt, number) for number in numbers]
            unfinished = _folder.shard_name(self._name, attempt, max(numbers, default=-1) + 1)
            # Windows keeps a draft that its writer has open. That writer will discard it.
            with contextlib.suppress(PermissionError):
                _remove([self._path(_folder.draft_name(unfinished))])
            _remove(map(self._path, shards))


def _link_new(source: str, target: str) -> None:
    """Raises `FileExistsError` where a rename would replace `target`."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL):
            raise
        # This file system has no links.
        if _folder.exists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target) from None
        os.rename(source, target)


def _remove(paths: Iterable[str]) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            atomic.remove(path)
