"""Appending samples to one part of a dataset."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import Any, NoReturn, Protocol, Self

from treepack import _native
from treepack._io.paths import Path, StorageOptions, Url, resolve
from treepack._options import checked_integer
from treepack.dataset import _shards
from treepack.dataset._attempt import Attempt
from treepack.dataset._listing import Entry
from treepack.dataset._reader import Dataset
from treepack.dataset._remote_attempt import RemoteAttempt
from treepack.dataset._shard_writer import ShardWriter, Totals, WriteGroup
from treepack.dataset._summary import Summary
from treepack.errors import PackError

# Groups are small because an uncached read of one sample fetches its whole group from the disk.
# docs/performance.md has the measurements.
_GROUP_BYTES = 32 << 10
# A file name has at most 255 bytes, and the names of a part's files add suffixes to this one.
_MAX_NAME = 200
# The mappings that are stored as dicts. A frame does not show the items of any other.
_PLAIN_MAPPINGS = frozenset([dict, OrderedDict, defaultdict, Counter])

_writers: weakref.WeakSet[Writer] = weakref.WeakSet()


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


def _disable_inherited() -> None:
    """Disable the writers that a forked child inherits. Its samples would never reach the disk."""
    for writer in _writers:
        writer._closed_reason = "is its parent's"


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disable_inherited)


class Writer:
    """Appends samples to the part `name` of the dataset in `folder`, in bounded memory.

    The part is finished by `close`, or by leaving a `with` block without an exception. If a
    finished part has that name already, this raises `FileExistsError`, unless `overwrite` is set.
    Writers with different names may share the folder. `parts` says how many the job has, so that a
    reader can detect missing or stale ones. A new shard is started once the current one reaches
    `shard_bytes`. The other options are those of `pack`.

    `folder` may be an fsspec URL, whose file system takes `storage_options`.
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
        storage_options: StorageOptions = None,
    ) -> None:
        _check_name(name)
        shard_bytes = checked_integer("shard_bytes", shard_bytes, 1)
        self._parts = None if parts is None else checked_integer("parts", parts, 1)
        self._group = _native.Group(
            min(_GROUP_BYTES, shard_bytes),
            checksum=checksum,
            compress=compress,
            allow_pickle=allow_pickle,
        )
        if not (folder := resolve(folder, "Writer(folder)", "write", storage_options)):
            raise FileNotFoundError(errno.ENOENT, "The path names no folder", folder)
        self._name, self._shard_bytes, self._pid = name, shard_bytes, os.getpid()
        self._shards: list[Totals] = []
        self._open_shard: ShardWriter | None = None
        # Why the writer accepts no more samples, or None while it does.
        self._closed_reason: str | None = None
        self._is_done = self._has_failed = False
        self._summary, self._allow_pickle = Summary(), allow_pickle
        self._attempt: Attempt | RemoteAttempt
        if isinstance(folder, Url):
            self._attempt = RemoteAttempt(folder, name, overwrite)
        else:
            self._attempt = Attempt(os.path.abspath(folder), name, overwrite)
        _writers.add(self)

    def append(self, sample: Any) -> None:
        """Add a copy of `sample`. A `PackError` leaves the writer unchanged."""
        if self._closed_reason:
            self._raise_unusable()
        if type(sample) not in _PLAIN_MAPPINGS and isinstance(sample, Mapping):
            self._summarise_items(sample)
        try:
            # True if the buffer is full, or a plan if the sample needs a group of its own.
            pending = self._group.add(sample)
        except PackError as error:
            # The sample was packed inside a one-item list, so take that step out of the path.
            path = error.path and re.sub(r"^tree\[0\]", "tree", error.path)
            raise PackError(error.cause, path) from error.__cause__
        if pending:
            self._locked(self._flush_if_open, pending)
        elif self._closed_reason:
            # Another thread closed the writer meanwhile, so the sample may not have been stored.
            self._raise_unusable()

    def extend(self, samples: Iterable[Any] | ArrowStream) -> None:
        """Append each of `samples`, or each row of a table with Arrow's stream interface."""
        if isinstance(samples, Mapping | str | bytes):
            raise TypeError(f"extend takes many samples: for one {type(samples).__name__}, append")
        rows: Any = samples
        if _is_table(samples):
            from treepack.dataset._arrow import reading

            rows = reading.rows(samples)
        for sample in rows:
            self.append(sample)

    def close(self) -> None:
        """Finish the part. When this returns, all of its samples are stored."""
        self._locked(self._finish)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if kind is not None:
            return self._abandon_locked(kind)
        try:
            self.close()
        except BaseException as failure:
            self._abandon_locked(type(failure))
            raise

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Writer cannot be pickled: make one in each task, with a name of its own")

    def _summarise_items(self, sample: Mapping[Any, Any]) -> None:
        try:
            frame = _native.pack([dict(sample)], allow_pickle=self._allow_pickle)
        except PackError:
            # `take` could not read such a sample either. If it is bad, `append` will say so.
            return
        self._summary.add(*_native.summarise_frame(frame, sys.maxsize))

    def _locked(self, work: Callable[..., None], *arguments: Any) -> None:
        if os.getpid() != self._pid:
            self._raise_unusable()
        _native.with_stream_lock(self, None, False, lambda _: self._run(work, *arguments))

    def _run(self, work: Callable[..., None], *arguments: Any) -> None:
        """Call `work`, and abandon the part after an I/O error.

        Work that Ctrl-C interrupts can be retried. After an I/O error, the shard's content is
        unknown, so the part must never be finished.
        """
        try:
            work(*arguments)
        except OSError as error:
            if not error.errno:
                raise
            path = self._open_shard.path if self._open_shard else self._attempt.marker
            self._abandon(type(error))
            if isinstance(error, FileNotFoundError):
                self._attempt.check_is_running()
            if error.filename is None:
                raise OSError(error.errno, error.strerror, path) from None
            raise

    def _raise_unusable(self) -> NoReturn:
        if os.getpid() != self._pid:
            raise RuntimeError("a Writer cannot be used after a fork: make one in each process")
        raise ValueError(f"the writer {self._name!r} {self._closed_reason}")

    def _abandon_locked(self, cause: type[BaseException]) -> None:
        if os.getpid() == self._pid:
            self._locked(self._abandon, cause)

    def _abandon(self, cause: type[BaseException]) -> None:
        if self._is_done or self._has_failed:
            return
        self._closed_reason = f"was stopped by {cause.__name__}, and its part is not finished"
        self._has_failed = True
        if self._open_shard:
            self._open_shard.discard()
            self._open_shard = None
        # If another attempt has cancelled this one, the check removes the shards written since.
        with contextlib.suppress(OSError):
            self._attempt.check_is_running()

    def _current_shard(self) -> ShardWriter | None:
        """The unfinished shard, if any. After a Ctrl-C, `_open_shard` may be a finished one."""
        shard = self._open_shard
        if shard and shard.path == self._attempt.shard_path(len(self._shards)):
            return shard
        return None

    def _stored_rows(self) -> int:
        """How many of the samples that went through the group's buffer have been written."""
        if shard := self._current_shard():
            return shard.totals.buffered_rows
        return self._shards[-1].buffered_rows if self._shards else 0

    def _flush_if_open(self, large_sample: _native.Plan | bool) -> None:
        if self._closed_reason:
            self._raise_unusable()
        self._flush()
        if isinstance(large_sample, _native.Plan):
            self._add(functools.partial(large_sample.write_to, lend=True), 1, 0)

    def _flush(self) -> None:
        frame, rows = self._group.frame(self._stored_rows())

        def write(write_chunk: Callable[[memoryview], None]) -> int:
            write_chunk(memoryview(frame))
            return len(frame)

        if rows:
            self._add(write, rows, rows)
            self._group.release(self._stored_rows())

    def _add(self, write: WriteGroup, rows: int, buffered_rows: int) -> None:
        # The previous call may have been interrupted while it was ending the shard.
        self._end_shard(self._shard_bytes)
        if (shard := self._current_shard()) is None:
            path = self._attempt.shard_path(len(self._shards))
            shard = self._open_shard = ShardWriter(path, self._stored_rows())
        shard.add(write, rows, buffered_rows)
        self._end_shard(self._shard_bytes)

    def _end_shard(self, min_size: int) -> None:
        shard = self._current_shard()
        if shard and (totals := shard.totals).rows and totals.size >= min_size:
            self._attempt.check_is_running()
            totals, entry = shard.finish(), Entry(shard.path)
            # Only this writer knows of the file, so its map needs no guard.
            reopen = functools.partial(_shards.open_shard, entry, for_views=True)
            self._summary.add_shard(lambda: reopen()[0], sys.maxsize)
            self._shards.append(totals)
            self._open_shard = None
            self._attempt.store_shards(len(self._shards))

    def _finish(self) -> None:
        if self._is_done:
            return
        if self._has_failed:
            self._raise_unusable()
        # A `close` that Ctrl-C interrupted may have published the manifest already.
        is_retry, self._closed_reason = self._closed_reason is not None, "is closed"
        if not (is_retry and self._attempt.has_finished):
            self._flush()
            self._end_shard(0)
            if self._open_shard:
                self._open_shard.discard()
            rows = [shard.rows for shard in self._shards]
            sizes = [shard.size for shard in self._shards]
            self._attempt.publish(rows, sizes, self._parts, self._summary.to_frame())
        self._attempt.clean_up()
        self._is_done = True


def _is_table(samples: object) -> bool:
    """A `Dataset` has exact samples to give, and a single column, with its dtype, has values."""
    cls = type(samples)
    return hasattr(cls, "__arrow_c_stream__") and not (
        issubclass(cls, Dataset) or hasattr(cls, "dtype")
    )


def _check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a writer's name is a str, not {type(name).__name__}")
    if not re.fullmatch(r"[^./\\\0][^/\\\0]*", name) or len(os.fsencode(name)) > _MAX_NAME:
        raise ValueError(
            f"{name!r} cannot name a writer: it must be a file name of 1 to {_MAX_NAME} bytes "
            "that does not start with a dot"
        )
