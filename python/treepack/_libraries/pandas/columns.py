"""pandas' extension arrays.

Each encoder returns fresh views of the underlying NumPy arrays. If the codec saw the same array
object twice, two columns would come back sharing it, and pandas would not know to copy it before a
write.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from pandas import arrays

from treepack._libraries.pandas import private
from treepack._libraries.pandas.scalars import decode_zone, encode_zone, period_dtype
from treepack._types.kind import Hook, Kind, checked_tuple, damaged, value_kind
from treepack.errors import PackError

# The bytes for each label in the hash table that pandas builds for an index. They count against
# `max_size`, because a `RangeIndex` can claim any number of labels in a few stored bytes.
LABEL_COST = 64


def is_column(values: Any) -> bool:
    return isinstance(values, np.ndarray | pd.api.extensions.ExtensionArray) and values.ndim == 1


def _checked_vector(values: Any, dtype_kinds: str, name: str) -> Any:
    """`values`, if it is a 1-d array in native byte order with a `dtype.kind` in `dtype_kinds`."""
    is_vector = type(values) is np.ndarray and values.ndim == 1
    if not is_vector or values.dtype.kind not in dtype_kinds or not values.dtype.isnative:
        raise damaged(name)
    return values


def _kind(cls: type, encode: Hook, decode: Hook, cost: Hook | None = None) -> tuple[type, Kind]:
    name = f"pandas.{cls.__name__}"

    def encode_flat(array: Any) -> Any:
        if array.ndim != 1:
            raise PackError(f"this {name} has {array.ndim} dimensions: pack its rows")
        return encode(array)

    def decode_checked(state: Any) -> Any:
        if type(array := decode(state, name)) is not cls:
            raise damaged(name)
        return array

    return cls, value_kind(name, encode_flat, decode_checked, feature="more types", cost=cost)


def _nullable_kind(cls: type, dtype_kinds: str) -> tuple[type, Kind]:
    def decode(state: Any, name: str) -> Any:
        values, mask = checked_tuple(state, name, None, None)
        values, mask = _checked_vector(values, dtype_kinds, name), _checked_vector(mask, "b", name)
        # Copy read-only arrays: pandas overwrites masked values even in calls such as `cumsum`.
        return cls(values, mask, copy=not (values.flags.writeable and mask.flags.writeable))

    return _kind(cls, private.values_and_mask, decode)


def _categories_cost(state: Any) -> int:
    categories = checked_tuple(state, "pandas.Categorical", None, None, bool)[1]
    return LABEL_COST * len(categories) if isinstance(categories, pd.Index) else 0


def _decode_categorical(state: Any, name: str) -> Any:
    codes, categories, ordered = state
    if not isinstance(categories, pd.Index):
        raise damaged(name)
    # `from_codes` checks that each code is in range.
    return pd.Categorical.from_codes(_checked_vector(codes, "i", name), categories, ordered)


def _decode_datetimes(state: Any, name: str) -> Any:
    utc, zone = checked_tuple(state, name, None, None)
    unit, _ = np.datetime_data(_checked_vector(utc, "M", name).dtype)
    if zone is None:
        return pd.DatetimeIndex(utc, copy=False).array
    # pandas interprets ints as UTC times, and does not copy them.
    dtype = pd.DatetimeTZDtype(unit, decode_zone(zone))
    return pd.DatetimeIndex(utc.view(np.int64), dtype=dtype, copy=False).array


def _decode_periods(state: Any, name: str) -> Any:
    ordinals, frequency = checked_tuple(state, name, None, str)
    return arrays.PeriodArray(_checked_vector(ordinals, "i", name), period_dtype(frequency))


def _decode_intervals(state: Any, name: str) -> Any:
    left, right, closed = checked_tuple(state, name, None, None, str)
    for side in left, right:
        if not isinstance(side, pd.Index) or type(side) is pd.RangeIndex:
            raise damaged(name)
    return arrays.IntervalArray.from_arrays(left, right, closed)


def _string_dtype(storage: str, has_nan: bool) -> Any:
    return pd.StringDtype(storage, np.nan) if has_nan else pd.StringDtype(storage)


def _encode_strings(array: Any) -> Any:
    return array.to_numpy(object, na_value=None).tolist(), array.dtype.na_value is not pd.NA


def _decode_strings(state: Any, name: str) -> Any:
    items, has_nan = checked_tuple(state, name, list, bool)
    if not all(item is None or isinstance(item, str) for item in items):
        raise damaged(name)
    return pd.array(np.array(items, object), _string_dtype("python", has_nan))


def _to_table(array: Any) -> Any:
    import pyarrow as pa

    return pa.table([array.__arrow_array__()], [""])


def _from_table(table: Any, name: str) -> Any:
    import pyarrow as pa

    if type(table) is not pa.Table or table.num_columns != 1:
        raise damaged(name)
    return table.column(0)


def _decode_arrow_strings(state: Any, name: str) -> Any:
    table, has_nan = checked_tuple(state, name, None, bool)
    return _string_dtype("pyarrow", has_nan).__from_arrow__(_from_table(table, name))


KINDS: dict[type, Kind] = dict(
    [
        _nullable_kind(arrays.BooleanArray, "b"),
        _nullable_kind(arrays.IntegerArray, "iu"),
        _nullable_kind(arrays.FloatingArray, "f"),
        _kind(
            pd.Categorical,
            lambda array: (array.codes, array.categories, bool(array.ordered)),
            _decode_categorical,
            _categories_cost,
        ),
        _kind(
            arrays.DatetimeArray,
            lambda array: (array.asi8.view(f"M8[{array.unit}]"), encode_zone(array.tz)),
            _decode_datetimes,
        ),
        _kind(
            arrays.TimedeltaArray,
            lambda array: array.asi8.view(f"m8[{array.unit}]"),
            lambda durations, name: (
                pd.TimedeltaIndex(_checked_vector(durations, "m", name), copy=False).array
            ),
        ),
        _kind(arrays.PeriodArray, lambda array: (array.asi8, array.freqstr), _decode_periods),
        _kind(
            arrays.IntervalArray,
            lambda array: (array.left, array.right, array.closed),
            _decode_intervals,
        ),
        _kind(arrays.StringArray, _encode_strings, _decode_strings),
        _kind(
            arrays.ArrowStringArray,
            lambda array: (_to_table(array), array.dtype.na_value is not pd.NA),
            _decode_arrow_strings,
        ),
        _kind(
            arrays.ArrowExtensionArray,
            _to_table,
            lambda table, name: arrays.ArrowExtensionArray(_from_table(table, name)),
        ),
    ]
)
