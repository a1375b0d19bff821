"""Rebuilds Arrow arrays on buffers that hold their own rows and nothing else.

Arrow's IPC writer can leak data from rows outside a slice. It pads a slice with the bytes that
follow it, keeps the spare bits of a bitmap and the value behind each null, and writes everything
that a view or a dense union could point to. This module slices buffers where that is enough, and
copies them only to zero or remove something. The arrays must already have been validated.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from treepack._types.spans import Integers, Mask, used_items
from treepack.errors import PackError


class _Rows(NamedTuple):
    """Which rows of a child array its parent needs. In each mask, None means all rows."""

    # The rows to keep. The others are removed.
    kept: Mask | None = None
    # Which of the kept rows a reader can reach. The others, such as the fields of a null struct,
    # stay in place but are cleared.
    visible: Mask | None = None
    # Whether a cleared row becomes null, rather than zero or empty.
    nullable: bool = True

    def select(self, items: NDArray[Any]) -> NDArray[Any]:
        return items if self.kept is None else items[self.kept]

    def count(self, array: Any) -> int:
        return len(array) if self.kept is None else int(np.count_nonzero(self.kept))


_ALL = _Rows()
_EMPTY = pa.py_buffer(b"")


def trim_batch(batch: Any) -> Any:
    """An equal record batch, from which the IPC writer will store no hidden data."""
    try:
        columns = batch.columns
        trimmed = [_trim(column, _ALL) for column in columns]
    except KeyError as error:
        # Older pyarrow can hold types for which it has no array class, such as month intervals.
        raise PackError(
            f"pyarrow {pa.__version__} cannot read one of these columns: upgrade it"
        ) from error
    if all(new is old for new, old in zip(trimmed, columns, strict=True)):
        return batch
    return pa.RecordBatch.from_arrays(trimmed, schema=batch.schema)


def _trim(array: Any, rows: _Rows) -> Any:
    if isinstance(array, pa.ExtensionArray):
        return pa.ExtensionArray.from_storage(array.type, _trim(array.storage, rows))
    return _TRIMMERS.get(type(array).__name__, _trim_fixed_width)(array, rows)


def _trim_child(array: Any, index: int, child: Any, kept: Mask | None, visible: Mask | None) -> Any:
    if kept is None and visible is None:
        return _trim(child, _ALL)
    return _trim(child, _Rows(kept, visible, array.type.field(index).nullable))


def _view_buffer(buffer: Any, dtype: Any, start: int, count: int) -> NDArray[Any]:
    if not count:  # The buffer may be missing.
        return np.empty(0, dtype)
    return np.frombuffer(buffer, dtype, start + count)[start:]


def _read_bits(buffer: Any, array: Any) -> Mask:
    start, skip = divmod(array.offset, 8)
    count = len(array)
    packed = _view_buffer(buffer, np.uint8, start, (skip + count + 7) // 8 if count else 0)
    return np.unpackbits(packed, bitorder="little")[skip : skip + count].view(np.bool_)


def _bitmap(mask: Mask) -> Any:
    return pa.py_buffer(np.packbits(mask, bitorder="little"))


def _trim_validity(array: Any, bitmap: Any, rows: _Rows) -> tuple[Any, Mask | None]:
    """The new validity bitmap, and a mask of the rows whose values a reader can reach."""
    if not array.null_count:
        if rows.visible is None or not rows.nullable:
            return None, rows.visible
        return _bitmap(rows.visible), rows.visible
    valid = rows.select(_read_bits(bitmap, array))
    if rows.visible is None:
        return _bitmap(valid), valid
    visible = valid & rows.visible
    return _bitmap(visible if rows.nullable else valid | ~rows.visible), visible


def _build(array: Any, count: int, buffers: list[Any], children: list[Any] | None = None) -> Any:
    return pa.Array.from_buffers(array.type, count, buffers, children=children)


def _trim_nulls(array: Any, rows: _Rows) -> Any:
    return pa.nulls(rows.count(array))


def _trim_booleans(array: Any, rows: _Rows) -> Any:
    bitmap, data = array.buffers()
    bitmap, visible = _trim_validity(array, bitmap, rows)
    values = rows.select(_read_bits(data, array))
    values = values if visible is None else values & visible
    return _build(array, len(values), [bitmap, _bitmap(values)])


def _trim_fixed_width(array: Any, rows: _Rows) -> Any:
    bitmap, data = array.buffers()
    count, width = len(array), array.type.bit_width // 8
    bitmap, visible = _trim_validity(array, bitmap, rows)
    # An array with no rows may have no buffer.
    data = _EMPTY if data is None else data
    if data.size != count * width:
        data = data.slice(array.offset * width if count else 0, count * width)
    elif rows is _ALL and visible is None:
        return array
    if rows.kept is None and visible is None:
        return _build(array, count, [None, data])
    word_size = math.gcd(width, 8)
    values = rows.select(np.ndarray((count, width // word_size), f"u{word_size}", data))
    if visible is not None:
        hidden = (~visible).nonzero()[0]
        if np.count_nonzero(values.take(hidden, axis=0)):
            values = values.copy()
            values[hidden] = 0
    return _build(array, len(values), [bitmap, pa.py_buffer(values.ravel())])


def _trim_offsets(
    array: Any, buffer: Any, dtype: Any, rows: _Rows, visible: Mask | None
) -> tuple[NDArray[Any], slice, Mask | None]:
    """Trim the offsets of a string or list array.

    Returns the new offsets, the range of the old items that they span, and a mask of the items in
    that range to keep, or None to keep them all.
    """
    if not len(array):
        return np.zeros(1, dtype), slice(0, 0), None
    offsets = _view_buffer(buffer, dtype, array.offset, len(array) + 1)
    start, stop = offsets.item(0), offsets.item(-1)
    if rows.kept is None and (
        visible is None or not np.count_nonzero((offsets[1:] != offsets[:-1]) & ~visible)
    ):
        return offsets - start if start else offsets, slice(start, stop), None
    lengths = offsets[1:] - offsets[:-1]
    used = np.ones(len(array), np.bool_) if rows.kept is None else rows.kept.copy()
    if visible is not None:
        used[used.nonzero()[0][~visible]] = False
    ends = rows.select(lengths * used).cumsum()
    return np.concatenate([[0], ends]).astype(dtype), slice(start, stop), used.repeat(lengths)


def _trim_binary(dtype: Any, array: Any, rows: _Rows) -> Any:
    bitmap, old_offsets, data = array.buffers()
    bitmap, visible = _trim_validity(array, bitmap, rows)
    offsets, extent, used = _trim_offsets(array, old_offsets, dtype, rows, visible)
    size = extent.stop - extent.start
    is_whole = size and size == data.size and offsets.nbytes == old_offsets.size
    if is_whole and rows is _ALL and bitmap is None:
        return array
    text = _view_buffer(data, np.uint8, extent.start, size)
    text = text if used is None else text[used]
    return _build(array, len(offsets) - 1, [bitmap, pa.py_buffer(offsets), pa.py_buffer(text)])


def _trim_binary_views(plain: Any, array: Any, rows: _Rows) -> Any:
    return _convert(_trim(_convert(array, plain), rows), array.type)


def _convert(array: Any, arrow_type: Any) -> Any:
    try:
        return array.cast(arrow_type)
    except (pa.ArrowNotImplementedError, pa.ArrowCapacityError):
        # Older pyarrow cannot cast views, and a cast to views takes at most 2 GiB of text.
        return pa.array(array.to_pylist(), arrow_type)


def _trim_lists(dtype: Any, array: Any, rows: _Rows) -> Any:
    bitmap, buffer, *_ = array.buffers()
    bitmap, visible = _trim_validity(array, bitmap, rows)
    offsets, extent, used = _trim_offsets(array, buffer, dtype, rows, visible)
    child = _trim_child(array, 0, array.values[extent], used, None)
    return _build(array, len(offsets) - 1, [bitmap, pa.py_buffer(offsets)], [child])


def _trim_list_views(dtype: Any, array: Any, rows: _Rows) -> Any:
    bitmap, *buffers = array.buffers()[:3]
    bitmap, visible = _trim_validity(array, bitmap, rows)
    starts, sizes = (
        rows.select(_view_buffer(buffer, dtype, array.offset, len(array))) for buffer in buffers
    )
    sizes = sizes if visible is None else sizes * visible
    used = used_items(starts.astype(np.int64), sizes.astype(np.int64))
    child = _trim_child(array, 0, array.values[used.extent], used.mask, None)
    buffers = [bitmap, pa.py_buffer(used.starts.astype(dtype)), pa.py_buffer(sizes)]
    return _build(array, len(sizes), buffers, [child])


def _trim_fixed_size_lists(array: Any, rows: _Rows) -> Any:
    bitmap, visible = _trim_validity(array, array.buffers()[0], rows)
    size = array.type.list_size
    values = array.values.slice(array.offset * size, len(array) * size)
    kept, visible = (None if mask is None else mask.repeat(size) for mask in (rows.kept, visible))
    child = _trim_child(array, 0, values, kept, visible)
    return _build(array, rows.count(array), [bitmap], [child])


def _trim_structs(array: Any, rows: _Rows) -> Any:
    bitmap, visible = _trim_validity(array, array.buffers()[0], rows)
    children = [
        _trim_child(array, index, array.field(index), rows.kept, visible)
        for index in range(array.type.num_fields)
    ]
    return _build(array, rows.count(array), [bitmap], children)


def _trim_unions(array: Any, rows: _Rows) -> Any:
    buffers = array.buffers()
    codes = rows.select(_view_buffer(buffers[1], np.int8, array.offset, len(array)))
    if array.type.mode == "dense":
        offsets = rows.select(_view_buffer(buffers[2], np.int32, array.offset, len(array)))
        return _trim_dense_unions(array, codes, offsets.astype(np.int64), rows.visible)
    children = []
    for index, code in enumerate(array.type.type_codes):
        visible = codes == code if rows.visible is None else (codes == code) & rows.visible
        children.append(_trim_child(array, index, array.field(index), rows.kept, visible))
    return _build(array, len(codes), [None, pa.py_buffer(codes)], children)


def _trim_dense_unions(
    array: Any, codes: NDArray[Any], offsets: Integers, visible: Mask | None
) -> Any:
    new_offsets, children = np.zeros(len(codes), np.int32), []
    for index, code in enumerate(array.type.type_codes):
        members = np.flatnonzero(codes == code)
        used = used_items(offsets[members], np.ones(len(members), np.int64))
        new_offsets[members] = used.starts
        visible_items = None
        if visible is not None:
            visible_items = np.zeros(used.starts.max(initial=-1) + 1, np.bool_)
            visible_items[used.starts[visible[members]]] = True
        child = array.field(index)[used.extent]
        children.append(_trim_child(array, index, child, used.mask, visible_items))
    return _build(
        array, len(codes), [None, pa.py_buffer(codes), pa.py_buffer(new_offsets)], children
    )


def _trim_runs(array: Any, rows: _Rows) -> Any:
    """Trim a run-end encoded array. A run is kept, or visible, if any of its rows is."""
    all_ends, start, count = array.run_ends.to_numpy(), array.offset, len(array)
    first = int(all_ends.searchsorted(start, "right"))
    stop = int(all_ends.searchsorted(start + count)) + 1 if count else first
    ends = np.minimum(all_ends[first:stop].astype(np.int64) - start, count)
    kept = visible = None
    if rows.kept is not None:
        ends = rows.kept.cumsum()[ends - 1]
        kept = np.diff(ends, prepend=0) > 0
        ends = ends[kept]
    if rows.visible is not None:
        visible = np.diff(rows.visible.cumsum()[ends - 1], prepend=0) > 0
    values = _trim(array.values[first:stop], _Rows(kept, visible, rows.nullable))
    run_ends = pa.array(ends.astype(all_ends.dtype))
    return _build(array, rows.count(array), [None], [run_ends, values])


def _trim_dictionaries(array: Any, rows: _Rows) -> Any:
    """Trim the indices. Unused dictionary values stay, because Arrow's equality includes them."""
    dictionary = _trim(array.dictionary, _ALL)
    # A cleared index becomes 0, which is out of range for an empty dictionary: use null there.
    indices = _trim(array.indices, rows if len(dictionary) else rows._replace(nullable=True))
    return pa.DictionaryArray.from_buffers(array.type, len(indices), indices.buffers(), dictionary)


# Keyed by class name, because older versions of pyarrow lack some of these classes. Every other
# class has fixed-width values.
_TRIMMERS: dict[str, Callable[[Any, _Rows], Any]] = {
    "NullArray": _trim_nulls,
    "BooleanArray": _trim_booleans,
    "BinaryArray": partial(_trim_binary, np.int32),
    "StringArray": partial(_trim_binary, np.int32),
    "LargeBinaryArray": partial(_trim_binary, np.int64),
    "LargeStringArray": partial(_trim_binary, np.int64),
    "BinaryViewArray": partial(_trim_binary_views, pa.large_binary()),
    "StringViewArray": partial(_trim_binary_views, pa.large_string()),
    "ListArray": partial(_trim_lists, np.int32),
    "MapArray": partial(_trim_lists, np.int32),
    "LargeListArray": partial(_trim_lists, np.int64),
    "ListViewArray": partial(_trim_list_views, np.int32),
    "LargeListViewArray": partial(_trim_list_views, np.int64),
    "FixedSizeListArray": _trim_fixed_size_lists,
    "StructArray": _trim_structs,
    "UnionArray": _trim_unions,
    "RunEndEncodedArray": _trim_runs,
    "DictionaryArray": _trim_dictionaries,
}
