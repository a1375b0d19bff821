"""Reading a dataset by index, in order, or by column."""

from __future__ import annotations

import functools
import itertools
import operator
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, SupportsIndex, Unpack

import numpy as np

from treepack import _native
from treepack._io import paths
from treepack._io.cache import Cache
from treepack._io.paths import Path, StorageOptions, is_path, resolve
from treepack._options import UnpackOptions
from treepack.dataset import _batches, _columns, _indices, _shards, _sources
from treepack.dataset._indices import iter_indices
from treepack.dataset._listing import Entry
from treepack.dataset._shard_cache import ShardCache
from treepack.errors import UnpackError

if TYPE_CHECKING:
    from treepack.dataset._arrow.writing import Table

# Each open shard uses one memory map, and Linux allows a process about 65,000.
_MAX_OPEN_SHARDS = 2048
# Iteration unpacks this many samples at a time, since a file that `save` made is one huge group.
_SCAN_BATCH = 1024
# A selection is iterated by index, and the samples may be large.
_SELECTION_BATCH = 32
_NOT_PICKLED = "_table", "_remote", "_summary", "_arrow_schema"


class Dataset:
    """The samples in a folder that `Writer`s made, in a saved list, or in several such sources.

    A folder with an unfinished writer or a missing shard raises `UnpackError`. With `partial`, its
    complete shards are read instead. The options are those of `unpack`, but `copy` is true by
    default.

    A source may be an fsspec URL, whose file system takes `storage_options`. Its shards are fetched
    into the local folder `cache`, which holds at most `cache_bytes`.
    """

    def __init__(
        self,
        source: Path | Iterable[Path],
        *,
        partial: bool = False,
        storage_options: StorageOptions = None,
        cache: Path | None = None,
        cache_bytes: int | None = None,
        **options: Unpack[UnpackOptions],
    ) -> None:
        _native.check_options(**options)
        is_single = (
            is_path(source) or isinstance(source, Dataset) or not isinstance(source, Iterable)
        )
        given: Any = [source] if is_single else list(source)  # type: ignore[arg-type]
        if any(isinstance(item, Dataset) for item in given):
            raise TypeError(
                "Dataset takes paths, not datasets: join folders with Dataset([folder, other]), "
                "and pick samples with select"
            )
        sources = [
            paths.absolute(resolve(path, "Dataset(source)", "iter_read", storage_options))
            for path in given
        ]
        self._options: UnpackOptions | None = options or None
        self._cache = Cache(cache, cache_bytes)
        if partial:
            self._open_partial(sources)
        else:
            self._set_shards(_sources.list_sources(sources, partial=False))

    def _set_shards(self, entries: list[Entry]) -> None:
        entries = _sources.completed(entries)
        max_bytes = self._cache.max_bytes
        for entry in entries:
            if entry.remote and max_bytes and entry.remote.size > max_bytes:
                raise ValueError(
                    f"cache_bytes={max_bytes} cannot hold {entry.path!r}, "
                    f"which has {entry.remote.size} bytes"
                )
        self.__setstate__({"_entries": entries})

    def _open_partial(self, sources: list[str]) -> None:
        """Writers may still be running, so open local shards now, and start over if one is gone."""
        entries = _sources.list_sources(sources, partial=True)
        while True:
            try:
                self._set_shards(entries)
                for number, entry in enumerate(entries[:_MAX_OPEN_SHARDS]):
                    try:
                        if not entry.remote:
                            self._table.shard(number)
                    except UnpackError:
                        # A damaged shard is reported when it is read. Only raise if it is gone.
                        os.stat(entry.path)
                return
            except FileNotFoundError:
                before, entries = entries, _sources.list_sources(sources, partial=True)
                if entries == before:
                    raise

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._entries: list[Entry] = list(itertools.starmap(Entry, state["_entries"]))
        starts = [0, *itertools.accumulate(entry.rows or 0 for entry in self._entries)]
        self._count = starts[-1]
        if self._count > sys.maxsize:
            raise UnpackError(f"the dataset claims {self._count} samples, which none can have")
        self._gives_views = not (self._options or {}).get("copy", True)
        self._remote: ShardCache | None = None
        opener: Any = functools.partial(_open_for_table, self._entries, self._gives_views)
        if any(entry.remote for entry in self._entries):
            self._remote = ShardCache(self._entries, self._cache, self._gives_views)
            opener = self._remote.open
        self._table = _native.Table(starts, opener, _MAX_OPEN_SHARDS, self._remote)
        # Made on first use, and shared with every selection.
        self._summary = functools.cache(
            functools.partial(_sources.summarise, self._entries, self._table, self._options)
        )
        self._arrow_schema: Any = None

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}
        return state | {"_entries": list(map(tuple, self._entries))}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return self._with_rows(self._all_rows()[index])
        try:
            return self._table.sample(index, self._options)
        except TypeError:
            _check_index_type(index)
            raise

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        """The samples at `indices`, prefetched together. torch's `DataLoader` calls this."""
        return self._table.samples(iter_indices(indices), self._options)

    def __iter__(self) -> Iterator[Any]:
        for number, entry in enumerate(self._entries):
            shard, row, has_retried = self._open_for_scan(number), 0, False
            while row < (entry.rows or 0):
                try:
                    samples = shard.scan(row, _SCAN_BATCH, self._options)
                except UnpackError:
                    remote = self._remote
                    if has_retried or not (remote and remote.discard_if_damaged(number, shard)):
                        # Read one by one, the good samples still come and the bad one is named.
                        start = sum(self._shard_sizes()[:number]) + row
                        yield from map(self.__getitem__, self._all_rows()[start:][:_SCAN_BATCH])
                        raise
                    shard, has_retried = self._open_for_scan(number), True
                    continue
                row += len(samples)
                yield from samples

    def _open_for_scan(self, number: int) -> _native.Shard:
        """Map a shard again, since the table's map has the kernel's read-ahead turned off."""
        if self._remote and self._entries[number].remote:
            self._remote.prefetch_after(number)
            self._remote.close_evicted(self._table, [])
            return self._remote.open(number, random_access=False)
        try:
            return _shards.open_shard(self._entries[number], for_views=self._gives_views)[0]
        except UnpackError:
            # If the file has been replaced, the table may still have the old one mapped.
            return self._table.shard(number)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object:
        """The samples as the rows of a table, for polars, DuckDB, pyarrow and pandas."""
        table = self._arrow_table()
        if self._arrow_schema is None:
            self._arrow_schema = table.schema()
        return table.reader(self._arrow_schema).__arrow_c_stream__(requested_schema)

    def _arrow_table(self) -> Table:
        try:
            from treepack.dataset._arrow.writing import Table
        except ImportError as error:
            error.add_note(
                "a Dataset's Arrow stream needs pyarrow: "
                "pip install '.[arrow]' in a clone of treepack"
            )
            raise
        sample_bytes = sum(entry.stored_size() for entry in self._entries) // max(self._count, 1)
        return Table(len(self), sample_bytes, self._records, self._summary())

    def _all_rows(self) -> _indices.Indices:
        return range(self._count)

    def _prefetch(self, numbers: list[int]) -> None:
        """Start to fetch remote shards, which are numbered as in `_shard_sizes`."""
        if self._remote:
            self._remote.prefetch(numbers)

    def _shard_sizes(self) -> list[int]:
        return [entry.rows or 0 for entry in self._entries]

    def _selection_bytes(self) -> bytes:
        """What tells this from another selection of the same shards."""
        return b""

    def __repr__(self) -> str:
        return f"<Dataset of {len(self)} samples in {len(self._entries)} shards>"

    @property
    def shards(self) -> list[str]:
        """The paths of the shards, in order. For a selection, those of the whole dataset."""
        return [str(entry.path) for entry in self._entries]

    def take(
        self,
        indices: Iterable[SupportsIndex],
        columns: Iterable[Any] | None = None,
        *,
        pad: Any = None,
    ) -> dict[Any, Any]:
        """The samples at `indices`, as a dict of columns, under the `arrays` and `device` options.

        Numbers make an array, arrays or lists of numbers a `Ragged`, and anything else a `View`.
        A column has one form and dtype for every batch. `pad` is a fill value that makes every
        `Ragged` a dense array, or a dict of them for the columns that it names.
        """
        if isinstance(columns, str | bytes):
            raise TypeError(f"columns is a list of keys: pass [{columns!r}]")
        if pad is not None:
            _batches.check_pad(pad)
        return self._batch(iter_indices(indices), None if columns is None else list(columns), pad)

    def select(self, indices: Iterable[SupportsIndex]) -> Dataset:
        """A dataset of the samples at `indices`, in that order. No sample is read or copied."""
        return self._with_rows(_indices.select(self._table, self._all_rows(), indices))

    def column(self, key: Any) -> Any:
        """A copy of the field `key` of every sample, in the form that `take` gives."""
        return self._batch(None, [key], None)[key]

    def verify(self) -> None:
        """Check every shard, and every checksum. Raises `UnpackError`."""
        for entry in self._entries:
            _shards.verify(entry)

    def _with_rows(self, rows: _indices.Indices) -> Dataset:
        selection = _Selection.__new__(_Selection)
        rows = rows if isinstance(rows, range) else np.ascontiguousarray(rows)
        table = self._table.with_rows(rows)
        vars(selection).update(vars(self), _rows=rows, _table=table, _arrow_schema=None)
        return selection

    def _records(self, indices: Iterable[Any] | None, keys: list[Any] | None) -> _columns.Records:
        if self._options and self._options.get("type") is not None:
            raise TypeError("type= checks samples, and not columns: open the dataset without it")
        names = None
        if keys is not None and all(type(key) is str for key in keys):
            names = [key.encode(errors="surrogatepass") for key in keys]
        frame, limit = self._table.gather(indices, names, (self._options or {}).get("max_size"))
        return _columns.Records.of(frame, limit, self._options)

    def _batch(
        self, indices: Iterable[Any] | None, keys: list[Any] | None, pad: Any
    ) -> dict[Any, Any]:
        columns = _columns.split(self._records(indices, keys), keys, self._summary())
        if pad is not None:
            columns = _batches.padded(columns, pad)
        return _batches.placed(columns, self._options) if self._options else columns


class _Selection(Dataset):
    """Some of a dataset's samples. Its table shares that dataset's open shards."""

    _rows: _indices.Indices

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._table = self._table.with_rows(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Any]:
        positions = range(len(self))
        for start in positions[::_SELECTION_BATCH]:
            yield from self.__getitems__(positions[start : start + _SELECTION_BATCH])

    def _all_rows(self) -> _indices.Indices:
        return self._rows

    def _shard_sizes(self) -> list[int]:
        """If the rows are not in order, they count as one shard."""
        if not _indices.is_sorted(self._rows):
            return [len(self)]
        return _indices.count_by_shard(self._rows, super()._shard_sizes())

    def _prefetch(self, numbers: list[int]) -> None:
        if self._remote and _indices.is_sorted(self._rows):
            super()._prefetch(numbers)

    def _selection_bytes(self) -> bytes:
        rows = self._rows
        return repr(rows).encode() if isinstance(rows, range) else rows.tobytes()


def _open_for_table(entries: list[Entry], for_views: bool, number: int) -> _native.Shard:
    return _shards.open_shard(entries[number], random_access=True, for_views=for_views)[0]


def _check_index_type(index: Any) -> None:
    """If `index` is no integer, raise a `TypeError` that says what to call instead."""
    try:
        operator.index(index)
    except TypeError:
        if isinstance(index, str | bytes):
            hint = f": for a field of every sample, call column({index!r})"
        elif isinstance(index, Iterable):
            hint = ": for several samples, call take, select or __getitems__"
        else:
            hint = ""
        found = type(index).__name__
        raise TypeError(f"a dataset's index is an integer or a slice, not {found}{hint}") from None
