"""pandas' dtypes, each stored as an empty array of that dtype."""

from __future__ import annotations

from typing import Any

import pandas as pd

from treepack._types.kind import Kind, damaged, value_kind
from treepack.errors import PackError

_NAME = "pandas.dtype"


def _encode(dtype: Any) -> Any:
    if type(dtype) is pd.CategoricalDtype and dtype.categories is None:
        # No array has this dtype, since an array always has categories.
        return dtype.ordered
    empty = pd.array([], dtype)
    if empty.dtype != dtype or repr(empty.dtype) != repr(dtype):
        raise PackError(f"no column has the dtype {dtype} as it is: pack its name")
    return empty


def _decode(state: Any) -> Any:
    if state is None or type(state) is bool:
        return pd.CategoricalDtype(ordered=state)
    if not isinstance(state, pd.api.extensions.ExtensionArray):
        raise damaged(_NAME)
    return state.dtype


_CLASSES = (
    *(pd.Int8Dtype, pd.Int16Dtype, pd.Int32Dtype, pd.Int64Dtype),
    *(pd.UInt8Dtype, pd.UInt16Dtype, pd.UInt32Dtype, pd.UInt64Dtype),
    *(pd.Float32Dtype, pd.Float64Dtype, pd.BooleanDtype, pd.StringDtype, pd.ArrowDtype),
    *(pd.CategoricalDtype, pd.DatetimeTZDtype, pd.PeriodDtype, pd.IntervalDtype),
)
KINDS: dict[type, Kind] = dict.fromkeys(
    _CLASSES, value_kind(_NAME, _encode, _decode, feature="library values")
)
