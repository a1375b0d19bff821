"""pandas' frames, series and indexes."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from treepack._libraries.pandas.columns import LABEL_COST, is_column
from treepack._libraries.pandas.scalars import decode_frequency, encode_frequency
from treepack._types.kind import Kind, damaged, parts, value_kind

_FRAME, _SERIES, _MULTI = "pandas.DataFrame", "pandas.Series", "pandas.MultiIndex"
_WITH_FREQUENCY = pd.DatetimeIndex, pd.TimedeltaIndex
# A block that is never freed. pandas copies values that two live blocks refer to before a write.
[_OTHER_USER] = pd.Series([0])._mgr.blocks


def _values(column: Any) -> Any:
    """Of a series or an index."""
    return column.to_numpy().view() if isinstance(column.dtype, np.dtype) else column.array


def _index(cls: type) -> Kind:
    name = f"pandas.{cls.__name__}"

    def encode(index: Any) -> Any:
        frequency = encode_frequency(index.freq) if cls in _WITH_FREQUENCY else None
        return _values(index), index.name, frequency

    def decode(state: Any) -> Any:
        values, label, frequency = parts(state, name, None, None, None)
        if not is_column(values):
            raise damaged(name)
        index = pd.Index(values, values.dtype, copy=False, name=label, tupleize_cols=False)
        if frequency is not None:
            if cls not in _WITH_FREQUENCY:
                raise damaged(name)
            # The public setter makes the whole range again, to compare it. Before pandas 3.1, the
            # index's array holds the frequency.
            holder = index if hasattr(cls, "_freq") else index._data
            holder._freq = decode_frequency(frequency)
        if type(index) is not cls:
            raise damaged(name)
        return index

    return value_kind(name, encode, decode, feature="more types", shared=True)


def _decode_range(state: Any) -> Any:
    return pd.RangeIndex.from_range(*parts(state, "pandas.RangeIndex", range, None))


def _encode_multi(index: Any) -> Any:
    pairs = list(map(_without_unused_labels, index.levels, index.codes))
    levels, codes = map(list, zip(*pairs, strict=True))
    return levels, codes, list(index.names), index.sortorder


def _without_unused_labels(level: Any, codes: Any) -> tuple[Any, Any]:
    """A slice has all the labels of its source. `remove_unused_levels` would reorder the rest."""
    # The extra place at the end is for the code -1, a missing label.
    used = np.zeros(len(level) + 1, np.bool_)
    used[codes.astype(np.intp)] = True
    places = used[:-1].nonzero()[0]
    if len(places) == len(level):
        return level, codes
    if isinstance(level, pd.RangeIndex):
        # It stays a range, from the first label that is used to the last.
        start, stop = (places[0], places[-1] + 1) if len(places) else (0, 0)
        places, kept = np.arange(start, stop), level[start:stop]
    else:
        kept = level[used[:-1]]
    new_codes = np.full(len(used), -1, np.min_scalar_type(-1 - len(places)))
    new_codes[places] = np.arange(len(places))
    return kept, new_codes[codes]


def _levels_cost(state: Any) -> int:
    levels, codes, _, _ = parts(state, _MULTI, list, list, list, None)
    labels = sum(len(level) for level in levels if isinstance(level, pd.Index))
    return LABEL_COST * labels + sum(it.nbytes for it in codes if type(it) is np.ndarray)


def _decode_multi(state: Any) -> Any:
    levels, codes, names, order = state
    if not all(isinstance(level, pd.Index) for level in levels) or len(levels) != len(codes):
        raise damaged(_MULTI)
    # Before pandas narrows them, which would hide a code that is out of range.
    if not all(map(_are_codes, codes, map(len, levels))):
        raise damaged(_MULTI)
    return pd.MultiIndex(levels, codes, order, names)


def _are_codes(codes: Any, count: int) -> bool:
    is_vector = type(codes) is np.ndarray and codes.ndim == 1 and codes.dtype.kind == "i"
    return is_vector and codes.min(initial=0) >= -1 and codes.max(initial=-1) < count


def _notes(frame: Any) -> tuple[dict[Any, Any], bool]:
    return frame.attrs, bool(frame.flags.allows_duplicate_labels)


def _with_notes(frame: Any, attrs: dict[Any, Any], allows_duplicates: bool) -> Any:
    frame.attrs = attrs
    frame.flags.allows_duplicate_labels = allows_duplicates
    return frame


def _copied_on_write(frame: Any) -> Any:
    """Has pandas copy a read-only column when it is assigned to, as it does one that is shared."""
    for block in frame._mgr.blocks:
        values = getattr(block.values, "_left", block.values)
        values = getattr(values, "_ndarray", values)
        if isinstance(values, np.ndarray) and not values.flags.writeable:
            block.refs.add_reference(_OTHER_USER)
    return frame


def _encode_series(series: Any) -> Any:
    return _values(series), series.index, series.name, *_notes(series)


def _decode_series(state: Any) -> Any:
    values, index, name, *notes = parts(state, _SERIES, None, None, None, dict, bool)
    if not (is_column(values) and isinstance(index, pd.Index) and len(values) == len(index)):
        raise damaged(_SERIES)
    series = pd.Series(values, index, values.dtype, name, copy=False)
    return _with_notes(_copied_on_write(series), *notes)


def _encode_frame(frame: Any) -> Any:
    """By pandas' own blocks, so that a wide frame does not come back fragmented."""
    # A dict, so that each large block is aligned.
    blocks: dict[int, Any] = {}
    for block in frame._mgr.blocks:
        values, places = block.values, block.mgr_locs.as_array.astype(np.int64)
        if isinstance(values.dtype, np.dtype):
            blocks[len(blocks)] = places, np.asarray(values).view()
        else:
            for at, column in enumerate(values if values.ndim == 2 else [values]):
                blocks[len(blocks)] = places[at : at + 1], column
    return frame.columns, frame.index, blocks, *_notes(frame)


def _decode_frame(state: Any) -> Any:
    columns, index, stored, *notes = parts(state, _FRAME, None, None, dict, dict, bool)
    if not (isinstance(columns, pd.Index) and isinstance(index, pd.Index)):
        raise damaged(_FRAME)
    blocks, count = [], 0
    for block in stored.values():
        places, values = parts(block, _FRAME, np.ndarray, None)
        count += places.size
        if not _are_codes(places, len(columns)) or not _fits(values, (len(places), len(index))):
            raise damaged(_FRAME)
        blocks.append((values, places))
    if count != len(columns):
        raise damaged(_FRAME)
    # pandas checks none of this. The places are copied first, since the frame may change.
    blocks = [(values, places.astype(np.intp)) for values, places in blocks]
    taken = np.concatenate([np.empty(0, np.intp), *(places for _, places in blocks)])
    if not np.array_equal(np.sort(taken), np.arange(count)):
        raise damaged(_FRAME)
    return _with_notes(_copied_on_write(_from_blocks(blocks, index, columns)), *notes)


def _fits(values: Any, shape: tuple[int, int]) -> bool:
    if type(values) is not np.ndarray:
        return (
            is_column(values) and not isinstance(values, np.ndarray) and shape == (1, len(values))
        )
    return bool(values.shape == shape)


def _from_blocks(blocks: list[Any], index: Any, columns: Any) -> Any:
    if not pd.__version__.startswith("2."):
        from pandas.api.internals import create_dataframe_from_blocks

        return create_dataframe_from_blocks(blocks, index, columns)
    from pandas.core.internals import BlockManager, api

    made = [api.make_block(values, places, ndim=2) for values, places in blocks]
    return pd.DataFrame._from_mgr(BlockManager(made, [columns, index]), [columns, index])


_INDEXES = pd.Index, pd.CategoricalIndex, pd.IntervalIndex, pd.PeriodIndex, *_WITH_FREQUENCY
KINDS: dict[type, Kind] = {
    pd.DataFrame: value_kind(
        _FRAME, _encode_frame, _decode_frame, feature="more types", shared=True
    ),
    pd.Series: value_kind(
        _SERIES, _encode_series, _decode_series, feature="more types", shared=True
    ),
    pd.MultiIndex: value_kind(
        _MULTI, _encode_multi, _decode_multi, feature="more types", shared=True, cost=_levels_cost
    ),
    pd.RangeIndex: value_kind(
        "pandas.RangeIndex",
        lambda it: (range(it.start, it.stop, it.step), it.name),
        _decode_range,
        feature="more types",
    ),
    **{cls: _index(cls) for cls in _INDEXES},
}
