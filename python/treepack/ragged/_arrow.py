"""Converts a `Ragged`'s values to and from Arrow. A conversion that would lose data raises."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Offsets = NDArray[np.int64]


def from_values(values: NDArray[Any]) -> Any:
    """An Arrow array of the rows of `values`. Trailing axes become fixed-size lists."""
    import pyarrow as pa

    array = _from_flat(values.reshape(-1))
    for axis in reversed(range(1, values.ndim)):
        arrow_type = pa.list_(array.type, values.shape[axis])
        array = pa.Array.from_buffers(
            arrow_type, math.prod(values.shape[:axis]), [None], children=[array]
        )
    return array


def _from_flat(flat: NDArray[Any]) -> Any:
    import pyarrow as pa

    dtype = flat.dtype
    if dtype.kind in "SU":
        # Go through a list: given the array, Arrow would cut each string at its first NUL.
        return pa.array(flat.tolist(), pa.binary() if dtype.kind == "S" else pa.string())
    native = flat if dtype.isnative else flat.astype(dtype.newbyteorder("="))
    if dtype.kind in "Mm":
        # Arrow ignores the multiplier in a unit such as `5s`, so convert to the base unit.
        native = native.astype(f"{dtype.char}8[{np.datetime_data(dtype)[0]}]", copy=False)
    try:
        array = pa.array(native)
    except (pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise TypeError(f"Arrow cannot hold values of dtype {dtype} ({error})") from None
    if dtype.kind in "Mm":
        restored = array.to_numpy(zero_copy_only=False).astype(dtype)
        is_exact = not np.any(restored.astype(np.int64) != flat.astype(np.int64))
    else:
        is_exact = dtype.kind != "O" or not _mixes_ints_into_floats(flat, array.type)
    if not is_exact:
        raise ValueError(f"Arrow's {array.type} would change some of these {dtype} values")
    return array


def _mixes_ints_into_floats(objects: NDArray[Any], arrow_type: Any) -> bool:
    import pyarrow as pa

    return pa.types.is_floating(arrow_type) and any(isinstance(item, int) for item in objects)


def to_levels(array: Any) -> tuple[NDArray[Any], list[Offsets]]:
    """The values of an Arrow list array, and the offsets of each level, innermost first."""
    import pyarrow as pa

    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if not isinstance(array, pa.Array) or not hasattr(array, "value_lengths"):
        found = array.type if isinstance(array, pa.Array) else type(array).__name__
        raise TypeError(f"from_arrow takes an Arrow list array, not {found}")
    _refuse_nulls(array)
    offsets = np.concatenate([[0], np.cumsum(array.value_lengths().to_numpy(), dtype=np.int64)])
    values, levels = _to_values(array.flatten())
    return values, [*levels, offsets]


def _to_values(array: Any) -> tuple[NDArray[Any], list[Offsets]]:
    """Like `to_levels`, for the items of a list: they may have no level of offsets."""
    import pyarrow as pa

    arrow_type = array.type
    _refuse_nulls(array)
    if pa.types.is_dictionary(arrow_type):
        return _to_values(array.dictionary_decode())
    if pa.types.is_run_end_encoded(arrow_type):
        import pyarrow.compute

        return _to_values(pyarrow.compute.run_end_decode(array))
    if isinstance(arrow_type, pa.FixedShapeTensorType):
        values = _to_values(array.storage)[0].reshape(len(array), *arrow_type.shape)
        axes = arrow_type.permutation or range(len(arrow_type.shape))
        return values.transpose(0, *(axis + 1 for axis in axes)), []
    if isinstance(arrow_type, pa.BaseExtensionType) and pa.types.is_nested(arrow_type.storage_type):
        return _to_values(array.storage)
    if pa.types.is_fixed_size_list(arrow_type):
        values, levels = _to_values(array.flatten())
        if levels:
            return values, [*levels, np.arange(len(array) + 1) * arrow_type.list_size]
        return values.reshape(len(array), arrow_type.list_size, *values.shape[1:]), []
    if hasattr(array, "value_lengths") and not pa.types.is_map(arrow_type):
        return to_levels(array)
    if pa.types.is_nested(arrow_type):
        # `to_numpy` would turn a nested column of ints into floats if it held a null.
        return np.fromiter(array.to_pylist(), object, len(array)), []
    if pa.types.is_timestamp(arrow_type) and arrow_type.tz is not None:
        raise ValueError(
            f"NumPy's times have no zone, so these would lose {arrow_type.tz!r}: for times in "
            f"UTC, cast them to pyarrow.timestamp({arrow_type.unit!r}) first"
        )
    if isinstance(arrow_type, pa.BaseExtensionType):
        raise ValueError(
            f"NumPy has no dtype for {arrow_type}: for the values that it stores, cast them to "
            f"{arrow_type.storage_type} first"
        )
    return array.to_numpy(zero_copy_only=False), []


def _refuse_nulls(array: Any) -> None:
    if array.null_count:
        raise ValueError(
            f"a Ragged has no nulls, but the {array.type} array has {array.null_count}: "
            "fill or drop them first"
        )
