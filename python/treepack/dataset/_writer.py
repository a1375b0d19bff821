"""Appending samples to one part of a dataset."""

from __future__ import annotations

import contextlib
import errno
import operator
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import Any, NoReturn, Self

from treepack import _native
from treepack.dataset import _folder
from treepack.dataset._shards import Draft
from treepack.errors import PackError, UnpackError
from treepack.files import _checked_path, _Path, _replacing

# A cold read of one sample takes its whole group from the disk: see docs/performance.md.
_GROUP_BYTES = 32 << 10
# What is left of a file name's 255 bytes.
_MAX_NAME = 200

_writers: weakref.WeakSet[Writer] = weakref.WeakSet()


def _end_inherited() -> None:
    """What a child appended would stay in its own memory."""
    for writer in _writers:
        writer._ended = "is its parent's"


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_end_inherited)


class Writer:
    """Appends samples to the part `name` of the dataset in `folder`, in bounded memory.

    The part is finished by `close`, or by leaving a `with` block without an exception. It then
    replaces any earlier part of that name. Writers of different names may share the folder. A shard
    is ended once it has `shard_bytes`. The other options are those of `pack`.
    """

    def __init__(
        self,
        folder: _Path,
        name: str = "data",
        *,
        shard_bytes: int = 256 << 20,
        compress: str | None = None,
        checksum: bool = True,
        allow_pickle: bool = False,
    ) -> None:
        _check_name(name)
        if operator.index(shard_bytes) < 1:
            raise ValueError("shard_bytes must be 1 or more")
        self._group = _native.Group(
            min(_GROUP_BYTES, shard_bytes),
            checksum=checksum,
            compress=compress,
            allow_pickle=allow_pickle,
        )
        if not (folder := _checked_path(folder, "Writer(folder)", "write")):
            raise FileNotFoundError(errno.ENOENT, "The path names no folder", folder)
        self._folder = os.path.abspath(folder)
        self._name, self._attempt, self._shard_bytes = name, os.urandom(6).hex(), shard_bytes
        self._marker = self._path(_folder.marker_name(name, self._attempt))
        self._draft: Draft | None = None
        self._rows: list[int] = []
        self._sizes: list[int] = []
        self._lock, self._pid = threading.RLock(), os.getpid()
        # Why it takes no more samples, once it does not.
        self._ended: str | None = None
        self._is_done = self._is_writing = False
        self._replaced = self._begin()
        _writers.add(self)

    def append(self, sample: Any) -> None:
        """Add a copy of `sample`. After a `PackError`, the writer is as it was."""
        if self._ended:
            self._refuse()
        try:
            due = self._group.add(sample)
        except PackError as error:
            # It was packed as a list of one.
            path = error.path and re.sub(r"^tree\[0\]", "tree", error.path)
            raise PackError(error.cause, path) from error.__cause__
        if due:
            self._guarded(self._flush, due)
        elif self._ended:
            # Another thread closed it meanwhile.
            self._refuse()

    def extend(self, samples: Iterable[Any]) -> None:
        """Append each of `samples`."""
        if isinstance(samples, Mapping | str | bytes):
            raise TypeError(f"extend takes many samples: for one {type(samples).__name__}, append")
        for sample in samples:
            self.append(sample)

    def close(self) -> None:
        """Finish the part. When this returns, it is on the disk."""
        with self._lock:
            if not self._is_done:
                self._guarded(self._finish)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        elif os.getpid() == self._pid:
            with self._lock:
                self._abandon(kind)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Writer cannot be pickled: make one in each task, with a name of its own")

    def _path(self, file: str) -> str:
        return os.path.join(self._folder, file)

    def _begin(self) -> list[str]:
        """Take the name from any unfinished writer. Returns the shards of its finished part."""
        os.makedirs(self._folder, exist_ok=True)
        with open(self._marker, "xb"):
            pass
        # Or a power cut could leave a folder that seems whole without this part.
        _replacing._sync_folder(self._folder)
        name, files = self._name, os.listdir(self._folder)
        own = [file for file in files if file.startswith((f"{name}.", f".{name}."))]
        part = _folder.parts(own).get(name, _folder.Part())
        # Markers first: a writer without its marker can no longer finish.
        self._remove(_folder.marker_name(name, it) for it in part.unfinished if it != self._attempt)
        finished = None
        with contextlib.suppress(FileNotFoundError, UnpackError):
            finished = _folder.read_manifest(self._folder, name)[0]
        is_draft = re.compile(rf"\.{re.escape(name)}\.[0-9a-f]{{12}}\.[0-9]+\.tpk\.tmp").fullmatch
        # Windows keeps one that its writer has open. That writer will discard it.
        with contextlib.suppress(PermissionError):
            self._remove(filter(is_draft, own))
        shards = {
            attempt: [_folder.shard_name(name, attempt, number) for number in numbers]
            for attempt, numbers in part.shards.items()
        }
        # If the list of the finished part cannot be read, any shard may be one of them.
        if finished or not part.is_done:
            for attempt in shards.keys() - {finished}:
                self._remove(shards.pop(attempt))
        return [file for some in shards.values() for file in some]

    def _remove(self, files: Iterable[str]) -> None:
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                _replacing.remove(self._path(file))

    def _guarded(self, work: Callable[..., None], *arguments: Any) -> None:
        """After any failure some samples may be lost, so the part must never be finished."""
        if os.getpid() != self._pid:
            self._refuse()
        with self._lock:
            # The flag stays set even if a second interrupt strikes in the handler below.
            if self._ended or self._is_writing:
                self._refuse()
            try:
                self._is_writing = True
                work(*arguments)
                self._is_writing = False
            except BaseException as error:
                path = self._marker if self._ended and not self._draft else self._shard_path()
                self._abandon(type(error))
                if isinstance(error, OSError) and error.errno and error.filename is None:
                    raise OSError(error.errno, error.strerror, path) from None
                raise

    def _refuse(self) -> NoReturn:
        if os.getpid() != self._pid:
            raise RuntimeError("a Writer cannot be used after a fork: make one in each process")
        raise ValueError(f"the writer {self._name!r} {self._ended or 'was interrupted'}")

    def _abandon(self, cause: type[BaseException]) -> None:
        if not self._is_done:
            self._ended = f"was stopped by {cause.__name__}, and its part is not finished"
        if self._draft:
            self._draft.discard()
            self._draft = None

    def _withdraw(self) -> None:
        """Leave the folder as if this unfinished writer had never begun."""
        if os.path.exists(self._marker):
            numbers = range(len(self._rows) + 1)
            self._remove(_folder.shard_name(self._name, self._attempt, it) for it in numbers)
            self._remove([self._marker])

    def _shard_path(self) -> str:
        return self._path(_folder.shard_name(self._name, self._attempt, len(self._rows)))

    def _flush(self, alone: _native.Plan | bool) -> None:
        frame, rows = self._group.finish()

        def write(put: Callable[[memoryview], None]) -> int:
            put(memoryview(frame))
            return len(frame)

        if rows:
            self._add(write, rows)
        if isinstance(alone, _native.Plan):
            self._add(alone.write_to, 1)

    def _add(self, write: Callable[[Callable[[memoryview], None]], int], rows: int) -> None:
        if self._draft is None:
            self._draft = Draft(self._shard_path())
        self._draft.add(write, rows)
        if self._draft.size >= self._shard_bytes:
            self._end_shard()

    def _end_shard(self) -> None:
        if not os.path.exists(self._marker):
            why = "Another writer has taken this name, or the folder was removed"
            raise FileNotFoundError(errno.ENOENT, why, self._marker)
        if self._draft:
            rows, size = self._draft.finish()
            self._draft = None
            self._rows.append(rows)
            self._sizes.append(size)

    def _finish(self) -> None:
        self._ended = "is closed"
        self._flush(False)
        self._end_shard()
        _replacing._sync_folder(self._folder)
        # The marker becomes the list, so one rename finishes the part, unless the name was taken.
        with open(self._marker, "r+b") as file:
            file.write(_folder.manifest(self._attempt, self._rows, self._sizes))
            file.flush()
            os.fsync(file.fileno())
        os.replace(self._marker, self._path(_folder.manifest_name(self._name)))
        self._is_done = True
        _replacing._sync_folder(self._folder)
        self._remove(self._replaced)


def _check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a writer's name is a str, not {type(name).__name__}")
    if not re.fullmatch(r"[^./\\\0][^/\\\0]*", name) or len(os.fsencode(name)) > _MAX_NAME:
        raise ValueError(
            f"{name!r} cannot name a writer: it must be a file name of 1 to {_MAX_NAME} bytes "
            "that does not start with a dot"
        )
