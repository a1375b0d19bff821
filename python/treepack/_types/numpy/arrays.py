"""The NumPy arrays and scalars that cannot be stored as their raw bytes.

Those are the arrays whose items are pointers (to objects or to variable-length strings), and the
string and structured scalars. A `memmap` is also here, and is packed as a plain array.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treepack._native import MAX_DTYPE_NESTING, MAX_RANK
from treepack._types.kind import (
    REPLACE,
    Kind,
    checked_tuple,
    container_kind,
    cost_per_character,
    damaged,
    value_kind,
)
from treepack.errors import PackError, UnpackError

_MAX_FIELDS = 1 << 16
# The bytes that are charged against `max_size` for building one field of a dtype.
FIELD_COST = 256
_MISSING_VALUE_TYPES = (type(None), str, float, np.float32, np.float64)


def _is_fortran(array: NDArray[Any]) -> bool:
    return array.flags.fnc


def _size(shape: Any, name: str) -> int:
    """Check a shape from a frame, and return its number of items."""
    if type(shape) is not tuple or len(shape) > MAX_RANK:
        raise damaged(name)
    if not all(type(length) is int and 0 <= length < 1 << 63 for length in shape):
        raise damaged(name)
    return math.prod(shape)


def _reshaped(flat: NDArray[Any], shape: tuple[int, ...], fortran: bool) -> NDArray[Any]:
    """Reshape `flat`, whose items are in C order, to an array that owns its memory."""
    return flat if len(shape) == 1 else flat.reshape(shape).copy("F" if fortran else "C")


def _refuse_metadata(dtype: np.dtype[Any]) -> None:
    if dtype.metadata is not None:
        raise PackError("dtype metadata would be lost: convert the array to a dtype without it")


def _nested_dtypes(dtypes: Iterable[np.dtype[Any]]) -> Iterator[np.dtype[Any]]:
    """These dtypes and all the dtypes nested in them.

    The count is limited, because with references a small frame can describe billions of fields.
    """
    pending = [(dtype, 1) for dtype in dtypes]
    for _ in range(_MAX_FIELDS):
        if not pending:
            return
        dtype, depth = pending.pop()
        if depth > MAX_DTYPE_NESTING:
            raise ValueError(f"the dtype nests more than {MAX_DTYPE_NESTING} deep")
        yield dtype
        if dtype.subdtype:
            pending.append((dtype.subdtype[0], depth))
        pending.extend((dtype[name], depth + 1) for name in dtype.names or ())
    raise ValueError(f"the dtype has more than {_MAX_FIELDS} fields")


def count_dtypes(dtypes: Iterable[np.dtype[Any]]) -> int:
    """Count these dtypes and all their fields, at any depth."""
    return sum(1 for _ in _nested_dtypes(dtypes))


def _objects(array: NDArray[Any]) -> Any:
    _refuse_metadata(array.dtype)
    return array.ravel().tolist()


def _shape_and_order(array: NDArray[Any]) -> Any:
    return array.shape, _is_fortran(array)


def _decode_objects(items: Any, extra: Any) -> NDArray[Any]:
    shape, fortran = checked_tuple(extra, "object array", tuple, bool)
    if type(items) is not list or len(items) != _size(shape, "object array"):
        raise damaged("object array")
    # Unlike `np.array`, this does not look inside the items.
    return _reshaped(np.fromiter(items, object, len(items)), shape, fortran)


def _encode_strings(array: NDArray[Any]) -> Any:
    dtype: Any = array.dtype
    options: dict[str, Any] = {} if dtype.coerce else {"coerce": False}
    if hasattr(dtype, "na_object"):
        if type(dtype.na_object) not in _MISSING_VALUE_TYPES:
            raise PackError(
                "a StringDType's na_object must be None, a float or a str, "
                f"not {dtype.na_object!r}: convert the array with astype"
            )
        options["na_object"] = dtype.na_object
    return array.shape, _is_fortran(array), options, array.ravel().tolist()


def _strings_cost(state: Any) -> int:
    items = checked_tuple(state, "string array", tuple, bool, dict, list)[3]
    return 32 * len(items) + 4 * sum(len(item) for item in items if type(item) is str)


def _decode_strings(state: Any) -> NDArray[Any]:
    shape, fortran, options, items = checked_tuple(state, "string array", tuple, bool, dict, list)
    # Check the types first. NumPy calls `str` on the missing value and on any item that is not a
    # string, and a small frame can hold a tree whose text is enormous.
    missing = options.get("na_object", "")
    item_types = set(map(type, items))
    if (
        len(items) != _size(shape, "string array")
        or not options.keys() <= {"coerce", "na_object"}
        or type(options.get("coerce", True)) is not bool
        or type(missing) not in _MISSING_VALUE_TYPES
        or not item_types <= {str, type(missing)}
    ):
        raise damaged("string array")
    if not hasattr(np.dtypes, "StringDType"):
        raise UnpackError(f"an array of StringDType needs NumPy 2, and this is {np.__version__}")
    if item_types != {str}:
        # NumPy recognises the missing value by identity, but each NaN unpacks as a new object.
        items = [item if type(item) is str else missing for item in items]
    return _reshaped(np.array(items, np.dtypes.StringDType(**options)), shape, fortran)


def _fields_dtype(rank: int, layout: Any, arrays: list[NDArray[Any]]) -> np.dtype[Any]:
    """Build and check the structured dtype that has one field for each array.

    Packing calls this too, so that it refuses every dtype that unpacking would refuse.
    """
    names, titles, offsets, itemsize, aligned = layout
    formats = [
        np.dtype((array.dtype, array.shape[rank:])) if array.ndim > rank else array.dtype
        for array in arrays
    ]
    if any(dtype.itemsize == 0 or dtype.kind == "T" for dtype in _nested_dtypes(formats)):
        raise ValueError("a dtype that holds objects cannot have empty or StringDType fields")
    # If fields overlapped, NumPy would follow another field's bytes as an object pointer.
    spans = sorted(
        (start, start + dtype.itemsize) for start, dtype in zip(offsets, formats, strict=True)
    )
    spans = [(0, 0), *spans, (itemsize, itemsize)]
    if any(start < end for (_, end), (start, _) in itertools.pairwise(spans)):
        raise ValueError("in a dtype that holds objects, fields cannot overlap or leave the item")
    description: Any = {"names": names, "formats": formats, "offsets": offsets, "titles": titles}
    dtype: np.dtype[Any] = np.dtype(description | {"itemsize": itemsize}, align=aligned)
    return dtype


def _encode_fields(array: NDArray[Any]) -> Any:
    dtype: Any = array.dtype
    for nested in _nested_dtypes([dtype]):
        _refuse_metadata(nested)
    if dtype.type is not np.void:
        raise PackError(
            "a numpy.record dtype that holds objects would come back as numpy.void: "
            "convert it with array.view((numpy.void, array.dtype))"
        )
    fields = [dtype.fields[name] for name in dtype.names]
    titles = [field[2] if len(field) > 2 else None for field in fields]
    if not all(title is None or type(title) is str for title in titles):
        raise PackError("the titles of a dtype's fields must be strings")
    offsets = [field[1] for field in fields]
    layout = list(dtype.names), titles, offsets, dtype.itemsize, dtype.isalignedstruct
    arrays = [array[name] for name in dtype.names]
    if _fields_dtype(array.ndim, layout, arrays) != dtype:
        raise PackError(f"dtype {dtype} holds objects and a subarray of subarrays: merge the two")
    return array.shape, _is_fortran(array), layout, arrays


def _checked_fields(state: Any) -> tuple[Any, ...]:
    name = "structured array"
    shape, _, layout, arrays = checked_tuple(state, name, tuple, bool, tuple, None)
    names, titles, offsets, itemsize, _ = checked_tuple(layout, name, None, None, None, int, bool)
    _size(shape, name)
    for column, allowed_types in (
        (arrays, {np.ndarray}),
        (names, {str}),
        (titles, {str, type(None)}),
        (offsets, {int}),
    ):
        if type(column) not in (list, tuple) or len(column) != len(arrays):
            raise damaged(name)
        if not set(map(type, column)) <= allowed_types:
            raise damaged(name)
    if not 0 < itemsize < 1 << 31 or any(array.shape[: len(shape)] != shape for array in arrays):
        raise damaged(name)
    checked: tuple[Any, ...] = state
    return checked


def _fields_cost(state: Any) -> int:
    shape, _, layout, arrays = _checked_fields(state)
    fields = count_dtypes(array.dtype for array in arrays)
    size: int = math.prod(shape) * (layout[3] + fields)
    return size + FIELD_COST * fields


def _decode_fields(state: Any) -> NDArray[Any]:
    shape, fortran, layout, arrays = _checked_fields(state)
    dtype = _fields_dtype(len(shape), layout, arrays)
    result = np.zeros(shape, dtype, order="F" if fortran else "C")
    for name, array in zip(layout[0], arrays, strict=True):
        result[name][...] = array
    return result


def _decode_void(array: Any) -> Any:
    if type(array) is not np.ndarray or array.ndim or not array.dtype.names:
        raise damaged("numpy.void")
    return array[()]


def _decode_str(text: Any) -> np.str_:
    if type(text) is not str:
        raise damaged("numpy.str_")
    return np.str_(text)


def _decode_bytes(raw: Any) -> np.bytes_:
    if type(raw) is not bytes:
        raise damaged("numpy.bytes_")
    return np.bytes_(raw)


# The kinds of arrays that hold pointers, by `dtype.kind`.
BY_DTYPE = {
    "O": container_kind(
        "numpy.objects", _objects, _decode_objects, shared=True, extra=_shape_and_order
    ),
    "T": value_kind(
        "numpy.strings", _encode_strings, _decode_strings, shared=True, cost=_strings_cost
    ),
    "V": value_kind("numpy.fields", _encode_fields, _decode_fields, shared=True, cost=_fields_cost),
}
_VOID = value_kind("numpy.void", np.asarray, _decode_void)

KINDS: dict[type, Kind] = {
    # Convert with the methods of `str` and `bytes`, because NumPy's own drop trailing NULs.
    np.str_: value_kind("numpy.str_", str.__str__, _decode_str, cost=cost_per_character(4)),
    np.bytes_: value_kind("numpy.bytes_", bytes.__bytes__, _decode_bytes),
    np.void: _VOID,
    np.record: _VOID,
    np.memmap: Kind(REPLACE, "numpy.memmap", partial(map, np.asarray), shared=True),
}
OTHER_KINDS = list(BY_DTYPE.values())
