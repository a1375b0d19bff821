"""Turning the frame that `Dataset.take` gathers into a dict of columns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from treepack import _native
from treepack.codec._view import _column, _open_item, _SequenceView, view
from treepack.ragged import Ragged


class _Column(_SequenceView):
    """A `View` that pickles as a frame of its values, so that a `DataLoader` worker can send it."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, self._values.to_frame()


def _restore(frame: bytes, max_size: int) -> _Column:
    values = view(frame, max_size=max_size)._values
    return _Column(values, None, values)


def split(frame: _native.Frame, max_size: int, keys: list[Any] | None) -> dict[Any, Any]:
    """Split a frame that holds a list of records into the columns `keys`, or into all columns."""
    rows = _open_item(_native.Items(frame, max_size), 0)
    if keys is None and (shared_fields := rows._values.fields()):
        keys, fields = shared_fields[0].keys(), shared_fields[1]
    else:
        keys = _all_keys(rows) if keys is None else list(dict.fromkeys(keys))
        try:
            fields = rows._values.under(keys)
        except KeyError as error:
            error.add_note("not every sample asked for has this key; `columns` picks the keys")
            raise
    return dict(zip(keys, map(_writable_column, fields), strict=True))


def _all_keys(rows: _SequenceView) -> list[Any]:
    """The keys of all rows together, so that no column is silently left out."""
    keys: dict[Any, None] = {}
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise TypeError(f"row {number} is not a dict or a record, and so has no columns")
        keys.update(dict.fromkeys(row))
    return list(keys)


def _writable_column(values: _native.Items) -> Any:
    """One column, with writable arrays. That is safe because only this batch uses the frame."""
    numbers = values.numbers(scalars=True)
    column = _column(values, _Column) if numbers is None else numbers
    if type(column) is not _Column:
        (column.values if type(column) is Ragged else column).setflags(write=True)
    return column
