"""pandas' frames, series and indexes."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from treepack._libraries.pandas import private
from treepack._libraries.pandas.columns import LABEL_COST, is_column
from treepack._libraries.pandas.scalars import decode_frequency, encode_frequency
from treepack._types.kind import Kind, checked_tuple, damaged, value_kind

_FRAME, _SERIES, _MULTI = "pandas.DataFrame", "pandas.Series", "pandas.MultiIndex"
_WITH_FREQUENCY = pd.DatetimeIndex, pd.TimedeltaIndex


def _values(column: Any) -> Any:
    """The NumPy array or extension array behind a series or an index."""
    return column.to_numpy().view() if isinstance(column.dtype, np.dtype) else column.array


def _index_kind(cls: type) -> Kind:
    name = f"pandas.{cls.__name__}"

    def encode(index: Any) -> Any:
        frequency = encode_frequency(index.freq) if cls in _WITH_FREQUENCY else None
        return _values(index), index.name, frequency

    def decode(state: Any) -> Any:
        values, label, frequency = checked_tuple(state, name, None, None, None)
        if not is_column(values):
            raise damaged(name)
        index = pd.Index(values, values.dtype, copy=False, name=label, tupleize_cols=False)
        if frequency is not None:
            if cls not in _WITH_FREQUENCY:
                raise damaged(name)
            private.set_frequency(index, decode_frequency(frequency))
        if type(index) is not cls:
            raise damaged(name)
        return index

    return value_kind(name, encode, decode, feature="more types", shared=True)


def _decode_range(state: Any) -> Any:
    return pd.RangeIndex.from_range(*checked_tuple(state, "pandas.RangeIndex", range, None))


def _encode_multi(index: Any) -> Any:
    pairs = list(map(_without_unused_labels, index.levels, index.codes))
    levels, codes = map(list, zip(*pairs, strict=True))
    return levels, codes, list(index.names), index.sortorder


def _without_unused_labels(level: Any, codes: Any) -> tuple[Any, Any]:
    """Drop the labels of a `MultiIndex` level that no row uses, and renumber its codes.

    A slice keeps all the labels of its source, which must not be stored. pandas' own
    `remove_unused_levels` would reorder the labels that remain.
    """
    # The extra slot at the end is for the code -1, which marks a missing label.
    used = np.zeros(len(level) + 1, np.bool_)
    used[codes.astype(np.intp)] = True
    positions = used[:-1].nonzero()[0]
    if len(positions) == len(level):
        return level, codes
    if isinstance(level, pd.RangeIndex):
        # Keep the level a range, from the first used label to the last.
        start, stop = (positions[0], positions[-1] + 1) if len(positions) else (0, 0)
        positions, kept = np.arange(start, stop), level[start:stop]
    else:
        kept = level[used[:-1]]
    new_codes = np.full(len(used), -1, np.min_scalar_type(-1 - len(positions)))
    new_codes[positions] = np.arange(len(positions))
    return kept, new_codes[codes]


def _levels_cost(state: Any) -> int:
    levels, codes, _, _ = checked_tuple(state, _MULTI, list, list, list, None)
    labels = sum(len(level) for level in levels if isinstance(level, pd.Index))
    return LABEL_COST * labels + sum(array.nbytes for array in codes if type(array) is np.ndarray)


def _decode_multi(state: Any) -> Any:
    levels, codes, names, order = state
    if not all(isinstance(level, pd.Index) for level in levels) or len(levels) != len(codes):
        raise damaged(_MULTI)
    # Check the codes before pandas casts them to a smaller type, which could hide a bad one.
    if not all(map(_are_codes, codes, map(len, levels))):
        raise damaged(_MULTI)
    return pd.MultiIndex(levels, codes, order, names)


def _are_codes(codes: Any, count: int) -> bool:
    """Whether `codes` is a vector of indices below `count`, in which -1 is allowed too."""
    is_vector = type(codes) is np.ndarray and codes.ndim == 1 and codes.dtype.kind == "i"
    return is_vector and codes.min(initial=0) >= -1 and codes.max(initial=-1) < count


def _metadata(frame: Any) -> tuple[dict[Any, Any], bool]:
    return frame.attrs, bool(frame.flags.allows_duplicate_labels)


def _with_metadata(frame: Any, attrs: dict[Any, Any], allows_duplicates: bool) -> Any:
    frame.attrs = attrs
    frame.flags.allows_duplicate_labels = allows_duplicates
    return frame


def _encode_series(series: Any) -> Any:
    return _values(series), series.index, series.name, *_metadata(series)


def _decode_series(state: Any) -> Any:
    values, index, name, *metadata = checked_tuple(state, _SERIES, None, None, None, dict, bool)
    if not (is_column(values) and isinstance(index, pd.Index) and len(values) == len(index)):
        raise damaged(_SERIES)
    return _with_metadata(private.build_series(values, index, name), *metadata)


def _encode_frame(frame: Any) -> Any:
    # The blocks go in a dict, not a list, so that each large one is aligned when packed.
    blocks = dict(enumerate(private.blocks_of(frame)))
    return frame.columns, frame.index, blocks, *_metadata(frame)


def _decode_frame(state: Any) -> Any:
    columns, index, stored, *metadata = checked_tuple(state, _FRAME, None, None, dict, dict, bool)
    if not (isinstance(columns, pd.Index) and isinstance(index, pd.Index)):
        raise damaged(_FRAME)
    blocks, count = [], 0
    for block in stored.values():
        positions, values = checked_tuple(block, _FRAME, np.ndarray, None)
        count += positions.size
        if not _are_codes(positions, len(columns)) or not _is_block_of_shape(
            values, (len(positions), len(index))
        ):
            raise damaged(_FRAME)
        blocks.append((positions, values))
    if count != len(columns):
        raise damaged(_FRAME)
    # Each column must be in exactly one block, which pandas does not check. Copy the positions
    # before checking them, because another process may be writing to their memory.
    blocks = [(positions.astype(np.intp), values) for positions, values in blocks]
    covered = np.concatenate([np.empty(0, np.intp), *(positions for positions, _ in blocks)])
    if not np.array_equal(np.sort(covered), np.arange(count)):
        raise damaged(_FRAME)
    return _with_metadata(private.build_frame(blocks, index, columns), *metadata)


def _is_block_of_shape(values: Any, shape: tuple[int, int]) -> bool:
    if type(values) is not np.ndarray:
        return (
            is_column(values) and not isinstance(values, np.ndarray) and shape == (1, len(values))
        )
    return bool(values.shape == shape)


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
        lambda index: (range(index.start, index.stop, index.step), index.name),
        _decode_range,
        feature="more types",
    ),
    **{cls: _index_kind(cls) for cls in _INDEXES},
}
