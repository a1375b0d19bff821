"""Reading a dataset by index, in order, or by column."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsIndex, Unpack

from treepack import _native
from treepack._io.paths import Path, is_path, local_path
from treepack._options import UnpackOptions
from treepack.dataset import _columns, _indices, _shards
from treepack.dataset._indices import iter_indices
from treepack.dataset._listing import Entry, list_dataset
from treepack.errors import UnpackError

# Each open shard uses one memory map, and Linux allows a process about 65,000.
_MAX_OPEN_SHARDS = 2048
# Iteration unpacks this many samples at a time, since a file that `save` made is one huge group.
_SCAN_BATCH = 1024
# A selection is iterated by index, and the samples may be large.
_SELECTION_BATCH = 32


class Dataset:
    """The samples in a folder that `Writer`s made, in a saved list, or in several such sources.

    A folder with an unfinished writer or a missing shard raises `UnpackError`. With `partial`, its
    complete shards are read instead. The options are those of `unpack`, but `copy` is true by
    default.
    """

    def __init__(
        self,
        source: Path | Iterable[Path],
        *,
        partial: bool = False,
        **options: Unpack[UnpackOptions],
    ) -> None:
        _native.check_options(**options)
        is_single_path = is_path(source) or not isinstance(source, Iterable)
        given: Any = [source] if is_single_path else source
        paths = [
            os.path.abspath(local_path(path, "Dataset(source)", "iter_read")) for path in given
        ]
        if partial and any(map(os.path.isdir, paths)):
            self._open_partial(paths, options)
        else:
            self._set_shards(_entries_of(paths, _complete_entries), options)

    def _set_shards(self, entries: list[Entry], options: UnpackOptions) -> None:
        self.__setstate__(
            {"_entries": list(map(_with_row_count, entries)), "_options": options or None}
        )

    def _open_partial(self, paths: list[str], options: UnpackOptions) -> None:
        """Writers may still be running, so open the shards now, and start over if one is gone."""
        entries = _entries_of(paths, _present_entries)
        while True:
            try:
                self._set_shards(entries, options)
                for number, entry in enumerate(entries[:_MAX_OPEN_SHARDS]):
                    try:
                        self._table.shard(number)
                    except UnpackError:
                        # A damaged shard is reported when it is read. Only raise if it is gone.
                        os.stat(entry.path)
                return
            except FileNotFoundError:
                before, entries = entries, _entries_of(paths, _present_entries)
                if entries == before:
                    raise

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._entries: list[Entry] = list(itertools.starmap(Entry, state["_entries"]))
        self._options: UnpackOptions | None = state["_options"]
        starts = [0, *itertools.accumulate(entry.rows or 0 for entry in self._entries)]
        self._count = starts[-1]
        if self._count > sys.maxsize:
            raise UnpackError(f"the dataset claims {self._count} samples, which none can have")
        self._gives_views = not (self._options or {}).get("copy", True)
        opener = functools.partial(_open_for_table, self._entries, self._gives_views)
        self._table = _native.Table(starts, opener, _MAX_OPEN_SHARDS)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_table"}
        return state | {"_entries": list(map(tuple, self._entries))}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return self._with_rows(range(self._count)[index])
        return self._table.sample(index, self._options)

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        """The samples at `indices`, prefetched together. torch's `DataLoader` calls this."""
        return self._table.samples(iter_indices(indices), self._options)

    def __iter__(self) -> Iterator[Any]:
        for number, entry in enumerate(self._entries):
            try:
                # Map the shard again, since the shared map has the kernel's read-ahead turned off.
                shard, _ = _shards.open_shard(entry, for_views=self._gives_views)
            except UnpackError:
                # If the file has been replaced, the table may still have the old one mapped.
                shard = self._table.shard(number)
            row = 0
            while row < (entry.rows or 0):
                samples = shard.scan(row, _SCAN_BATCH, self._options)
                row += len(samples)
                yield from samples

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
        return [entry.path for entry in self._entries]

    def take(
        self, indices: Iterable[SupportsIndex], columns: Iterable[Any] | None = None
    ) -> dict[Any, Any]:
        """The samples at `indices`, as a dict of columns like those that `View.column` returns."""
        if isinstance(columns, str | bytes):
            raise TypeError(f"columns is a list of keys: pass [{columns!r}]")
        return self._gather(iter_indices(indices), None if columns is None else list(columns))

    def select(self, indices: Iterable[SupportsIndex]) -> Dataset:
        """A dataset of the samples at `indices`, in that order. No sample is read or copied."""
        return self._with_rows(_indices.select(range(self._count), indices))

    def column(self, key: Any) -> Any:
        """A copy of the field `key` of every sample, in the form that `View.column` returns."""
        return self._gather(None, [key])[key]

    def verify(self) -> None:
        """Check every shard, and every checksum. Raises `UnpackError`."""
        for entry in self._entries:
            _shards.verify(entry)

    def _with_rows(self, rows: _indices.Indices) -> Dataset:
        selection = _Selection.__new__(_Selection)
        vars(selection).update(vars(self), _rows=rows)
        return selection

    def _gather(self, indices: Iterable[Any] | None, keys: list[Any] | None) -> dict[Any, Any]:
        names = None
        if keys is not None and all(type(key) is str for key in keys):
            names = [key.encode(errors="surrogatepass") for key in keys]
        max_size = (self._options or {}).get("max_size")
        return _columns.split(*self._table.gather(indices, names, max_size), keys)


class _Selection(Dataset):
    """Some of a dataset's samples. It shares that dataset's open shards."""

    _rows: _indices.Indices

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return self._with_rows(self._rows[index])
        return super().__getitem__(self._rows[_indices.check(index, len(self))])

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        return super().__getitems__(_indices.select(self._rows, indices))

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _SELECTION_BATCH):
            yield from super().__getitems__(self._rows[start : start + _SELECTION_BATCH])

    def select(self, indices: Iterable[SupportsIndex]) -> Dataset:
        return self._with_rows(_indices.select(self._rows, indices))

    def _shard_sizes(self) -> list[int]:
        return _indices.count_by_shard(self._rows, super()._shard_sizes())

    def _selection_bytes(self) -> bytes:
        rows = self._rows
        return repr(rows).encode() if isinstance(rows, range) else rows.tobytes()

    def _gather(self, indices: Iterable[Any] | None, keys: list[Any] | None) -> dict[Any, Any]:
        rows = self._rows if indices is None else _indices.select(self._rows, indices)
        return super()._gather(iter_indices(rows), keys)


def _open_for_table(entries: list[Entry], for_views: bool, number: int) -> _native.Shard:
    return _shards.open_shard(entries[number], random_access=True, for_views=for_views)[0]


def _entries_of(paths: list[str], list_folder: Callable[[str], list[Entry]]) -> list[Entry]:
    """The shards of each folder among `paths`, and each other path as a shard."""
    lists = (list_folder(path) if os.path.isdir(path) else [Entry(path)] for path in paths)
    return list(itertools.chain.from_iterable(lists))


def _present_entries(folder: str) -> list[Entry]:
    return list_dataset(folder).entries


def _complete_entries(folder: str) -> list[Entry]:
    """The folder's shards, or an error if the dataset is incomplete."""
    entries, problems, _ = list_dataset(folder)
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise UnpackError(
            f"the dataset is not whole: {'; '.join(problems[:3])}{more}. "
            f"Write that part of {folder} again (with overwrite=True, if it has finished before), "
            "or pass partial=True for the shards that there are"
        )
    return entries


def _with_row_count(entry: Entry) -> Entry:
    """Fill in the number of samples of a shard that has no manifest, by opening the shard."""
    if entry.rows is not None:
        return entry
    shard, rows = _shards.open_shard(entry, random_access=True)
    return entry._replace(rows=rows, fingerprint=shard.fingerprint)
