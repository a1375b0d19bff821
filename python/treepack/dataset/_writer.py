"""Appending samples to one part of a dataset."""

from __future__ import annotations

import contextlib
import errno
import functools
import operator
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import Any, NoReturn, Self

from treepack import _native
from treepack._io.paths import Path, local_path
from treepack.dataset._attempt import Attempt
from treepack.dataset._draft import Draft, Totals, WriteGroup
from treepack.errors import PackError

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

    The part is finished by `close`, or by leaving a `with` block without an exception. A finished
    part of that name is a `FileExistsError`, unless `overwrite` asks to replace it. Writers of
    different names may share the folder, and `parts` says how many the job has, so that a reader
    finds any that are missing or stale. A shard is ended once it has `shard_bytes`. The other
    options are those of `pack`.
    """

    def __init__(
        self,
        folder: Path,
        name: str = "data",
        *,
        parts: int | None = None,
        overwrite: bool = False,
        shard_bytes: int = 256 << 20,
        compress: str | None = None,
        checksum: bool = True,
        allow_pickle: bool = False,
    ) -> None:
        _check_name(name)
        if operator.index(shard_bytes) < 1:
            raise ValueError("shard_bytes must be 1 or more")
        self._parts = None if parts is None else operator.index(parts)
        if self._parts is not None and self._parts < 1:
            raise ValueError("parts must be 1 or more")
        self._group = _native.Group(
            min(_GROUP_BYTES, shard_bytes),
            checksum=checksum,
            compress=compress,
            allow_pickle=allow_pickle,
        )
        if not (folder := local_path(folder, "Writer(folder)", "write")):
            raise FileNotFoundError(errno.ENOENT, "The path names no folder", folder)
        self._name, self._shard_bytes, self._pid = name, shard_bytes, os.getpid()
        self._shards: list[Totals] = []
        self._draft: Draft | None = None
        # Why it takes no more samples, once it does not.
        self._ended: str | None = None
        self._is_done = self._has_failed = False
        self._attempt = Attempt(os.path.abspath(folder), name, overwrite)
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
            self._locked(self._flush_if_open, due)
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
        self._locked(self._finish)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if kind is not None:
            return self._stop(kind)
        try:
            self.close()
        except BaseException as failure:
            self._stop(type(failure))
            raise

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Writer cannot be pickled: make one in each task, with a name of its own")

    def _locked(self, work: Callable[..., None], *arguments: Any) -> None:
        if os.getpid() != self._pid:
            self._refuse()
        _native.with_stream_lock(self, None, False, lambda _: self._run(work, *arguments))

    def _run(self, work: Callable[..., None], *arguments: Any) -> None:
        """Work that is interrupted can be done again. After a failure of the disk, it is unknown
        what the shard holds, so the part must never be finished.
        """
        try:
            work(*arguments)
        except OSError as error:
            if not error.errno:
                raise
            path = self._draft.path if self._draft else self._attempt.marker
            self._abandon(type(error))
            if isinstance(error, FileNotFoundError):
                self._attempt.check_is_running()
            if error.filename is None:
                raise OSError(error.errno, error.strerror, path) from None
            raise

    def _refuse(self) -> NoReturn:
        if os.getpid() != self._pid:
            raise RuntimeError("a Writer cannot be used after a fork: make one in each process")
        raise ValueError(f"the writer {self._name!r} {self._ended}")

    def _stop(self, cause: type[BaseException]) -> None:
        if os.getpid() == self._pid:
            self._locked(self._abandon, cause)

    def _abandon(self, cause: type[BaseException]) -> None:
        if self._is_done or self._has_failed:
            return
        self._ended = f"was stopped by {cause.__name__}, and its part is not finished"
        self._has_failed = True
        if self._draft:
            self._draft.discard()
            self._draft = None
        # Another attempt may have ended this one, and could not remove shards that came later.
        with contextlib.suppress(OSError):
            self._attempt.check_is_running()

    def _current_draft(self) -> Draft | None:
        """An interrupt may have come between listing a draft as a shard and dropping it."""
        is_current = self._draft and self._draft.path == self._attempt.shard_path(len(self._shards))
        return self._draft if is_current else None

    def _stored_rows(self) -> int:
        """How many of the samples that have passed through the group are stored."""
        if draft := self._current_draft():
            return draft.totals.buffered_rows
        return self._shards[-1].buffered_rows if self._shards else 0

    def _flush_if_open(self, alone: _native.Plan | bool) -> None:
        if self._ended:
            self._refuse()
        self._flush()
        if isinstance(alone, _native.Plan):
            self._add(functools.partial(alone.write_to, lend=True), 1, 0)

    def _flush(self) -> None:
        frame, rows = self._group.frame(self._stored_rows())

        def write(put: Callable[[memoryview], None]) -> int:
            put(memoryview(frame))
            return len(frame)

        if rows:
            self._add(write, rows, rows)
            self._group.release(self._stored_rows())

    def _add(self, write: WriteGroup, rows: int, buffered_rows: int) -> None:
        # The last call may have been interrupted as it ended the shard.
        self._end_shard(self._shard_bytes)
        if (draft := self._current_draft()) is None:
            path = self._attempt.shard_path(len(self._shards))
            draft = self._draft = Draft(path, self._stored_rows())
        draft.add(write, rows, buffered_rows)
        self._end_shard(self._shard_bytes)

    def _end_shard(self, min_size: int) -> None:
        draft = self._current_draft()
        if draft and draft.totals.rows and draft.totals.size >= min_size:
            self._attempt.check_is_running()
            self._shards.append(draft.finish())
            self._draft = None

    def _finish(self) -> None:
        if self._is_done:
            return
        if self._has_failed:
            self._refuse()
        is_resumed, self._ended = self._ended is not None, "is closed"
        if not (is_resumed and self._attempt.has_finished):
            self._flush()
            self._end_shard(0)
            if self._draft:
                self._draft.discard()
            rows, sizes = [it.rows for it in self._shards], [it.size for it in self._shards]
            self._attempt.publish(rows, sizes, self._parts)
        self._attempt.clean_up()
        self._is_done = True


def _check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a writer's name is a str, not {type(name).__name__}")
    if not re.fullmatch(r"[^./\\\0][^/\\\0]*", name) or len(os.fsencode(name)) > _MAX_NAME:
        raise ValueError(
            f"{name!r} cannot name a writer: it must be a file name of 1 to {_MAX_NAME} bytes "
            "that does not start with a dot"
        )
