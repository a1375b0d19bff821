"""NumPy's masked arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from treepack._types.kind import (
    Kind,
    checked_tuple,
    damaged,
    value_kind,
)
from treepack._types.numpy.arrays import FIELD_COST, count_dtypes
from treepack.errors import PackError

# The instance attributes that every masked array has.
_MASKED_ATTRIBUTES = frozenset(vars(np.ma.MaskedArray([0], mask=[False])))
# A masked array copies these attributes from the `memmap` that it wraps.
_MEMMAP_ATTRIBUTES = frozenset({"_mmap", "filename", "offset", "mode"})

# Much of `numpy.ma` has no type annotations.
_ma: Any = np.ma


def _encode_masked_array(array: Any) -> Any:
    data = array.data
    extra = vars(array).keys() - _MASKED_ATTRIBUTES
    if type(data) is np.memmap:
        extra -= _MEMMAP_ATTRIBUTES
    elif type(data) is not np.ndarray:
        raise PackError(
            f"the masked array's data is a {type(data).__name__}, which would not come back as "
            "one: mask a plain ndarray"
        )
    if extra:
        raise PackError(f"the masked array's attribute {min(extra)!r} would be lost: delete it")
    mask = _ma.getmask(array)
    if mask is _ma.nomask and data.dtype.names is None:
        mask = None
    else:
        mask = np.asarray(_ma.getmaskarray(array), _ma.make_mask_descr(data.dtype))
    # Reading the public `fill_value` would store the default in the caller's array.
    fill = None if array._fill_value is None else np.asarray(array._fill_value)
    if (mask is not None and mask.shape != data.shape) or (fill is not None and fill.ndim):
        raise PackError("the masked array's mask or fill value does not have the shape it should")
    return data, mask, fill, bool(array.hardmask)


def _masked_array_cost(state: Any) -> int:
    data, mask, fill, _ = checked_tuple(state, "masked array", None, None, None, bool)
    cost = fill.nbytes if isinstance(fill, np.ndarray) else 0
    if isinstance(data, np.ndarray) and isinstance(mask, np.ndarray) and data.dtype.names:
        # For a structured array, NumPy allocates a mask of its own before it takes the stored one.
        cost += mask.nbytes + FIELD_COST * count_dtypes([data.dtype])
    return cost


def _decode_masked_array(state: Any) -> Any:
    data, mask, fill, hard = checked_tuple(state, "masked array", np.ndarray, None, None, bool)
    if fill is not None and (type(fill) is not np.ndarray or fill.ndim):
        raise damaged("masked array")
    if mask is None and data.dtype.names is None:
        array = _ma.MaskedArray(data, hard_mask=hard)
    elif (
        type(mask) is np.ndarray
        and mask.shape == data.shape
        and mask.dtype == _ma.make_mask_descr(data.dtype)
    ):
        array = _ma.MaskedArray(data, mask, hard_mask=hard, keep_mask=False, shrink=False)
    else:
        raise damaged("masked array")
    # The public setter casts, and NumPy's own defaults (999999 for int8) do not survive a cast.
    array._fill_value = None if fill is None else fill.copy()
    return array


def _decode_masked(state: Any) -> Any:
    if state is not None:
        raise damaged("numpy.masked")
    return _ma.masked


KINDS: dict[type, Kind] = {
    type(_ma.masked): value_kind("numpy.masked", lambda _: None, _decode_masked),
    _ma.MaskedArray: value_kind(
        "numpy.MaskedArray",
        _encode_masked_array,
        _decode_masked_array,
        shared=True,
        cost=_masked_array_cost,
    ),
}
