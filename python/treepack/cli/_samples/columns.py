"""The exact Python values of a Parquet column.

A column is read in Parquet's own types, as `footer` explains. The field that its writer declared
says what they mean: a time zone, a duration, an extension type. pyarrow's own `to_pylist` is used
only for simple types, since for the others its result depends on the libraries that are installed.
"""

from __future__ import annotations

import itertools
import json
import re
import uuid
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from treepack.cli._samples import times
from treepack.errors import UnpackError

_NAME_KEY, _METADATA_KEY = b"ARROW:extension:name", b"ARROW:extension:metadata"
# Extension types whose stored value is the value itself.
_TRANSPARENT = re.compile(
    r"arrow\.json|geoarrow\.wk[bt]|datasets\.features\.features\.Array\dDExtensionType"
)


def values(array: Any, field: Any, name: str) -> list[Any]:
    """A list of numbers becomes an array of their type, unless it has a null."""
    try:
        return _values(array, field, as_arrays=True)
    except (ValueError, OverflowError) as error:
        raise UnpackError(f"Python has no exact value for the column {name!r}: {error}") from None


def _values(array: Any, field: Any, *, as_arrays: bool = False) -> list[Any]:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if array.null_count == len(array):
        return [None] * len(array)
    if array.null_count:
        valid = iter(_values(array.drop_null(), field, as_arrays=as_arrays))
        return [next(valid) if is_valid else None for is_valid in array.is_valid().to_pylist()]
    declared, extension, metadata = _meaning(field or pa.field("", array.type))
    if not extension:
        return _plain(array, declared, as_arrays)
    if extension == "arrow.fixed_shape_tensor":
        return _tensors(array, declared, json.loads(metadata))
    stored = _plain(array, declared, as_arrays=False)
    match extension:
        case "pandas.period":
            pandas, frequency = times.need_pandas("periods"), json.loads(metadata)["freq"]
            return list(pandas.arrays.PeriodArray(np.array(stored), pandas.PeriodDtype(frequency)))
        case "pandas.interval":
            pandas, closed = times.need_pandas("intervals"), json.loads(metadata)["closed"]
            ends = (pandas.Index([it[side] for it in stored]) for side in ("left", "right"))
            return list(pandas.arrays.IntervalArray.from_arrays(*ends, closed))
        case "arrow.uuid":
            return [uuid.UUID(bytes=it) for it in stored]
        case "arrow.bool8":
            return list(map(bool, stored))
    if _TRANSPARENT.fullmatch(extension):
        return stored
    raise ValueError(f"it has the extension type {extension!r}, which only its writer knows")


def _meaning(field: Any) -> tuple[Any, str, bytes]:
    """The type under any categorical or extension, and the extension's name and metadata."""
    declared, notes = field.type, field.metadata or {}
    # An extension type that is not registered in this process is only a note on the field.
    name, metadata = notes.get(_NAME_KEY, b"").decode(), notes.get(_METADATA_KEY, b"")
    while True:
        if pa.types.is_dictionary(declared):
            declared = declared.value_type
        elif isinstance(declared, pa.BaseExtensionType):
            if isinstance(declared, pa.FixedShapeTensorType):
                layout = {"shape": declared.shape, "permutation": declared.permutation}
                metadata = json.dumps(layout).encode()
            elif isinstance(declared, pa.ExtensionType):
                metadata = declared.__arrow_ext_serialize__()
            name, declared = declared.extension_name, declared.storage_type
        else:
            return declared, name, metadata


def _plain(array: Any, declared: Any, as_arrays: bool) -> list[Any]:
    """`array` has no nulls, though its children may."""
    types, kind = pa.types, array.type
    if types.is_struct(kind):
        names = [field.name for field in kind]
        if len(set(names)) < len(names):
            raise ValueError("a struct has two fields of one name")
        fields = {field.name: field for field in _children(declared)}
        children = map(_values, array.flatten(), map(fields.get, names))
        return [dict(zip(names, row, strict=True)) for row in zip(*children, strict=True)]
    if types.is_map(kind):
        entries, offsets = _items(array)
        sides = (declared.key_field, declared.item_field) if types.is_map(declared) else [None] * 2
        return _split(list(zip(*map(_values, entries.flatten(), sides), strict=True)), offsets)
    if types.is_list(kind):
        return _lists(array, next(iter(_children(declared)), None), as_arrays)
    if types.is_timestamp(kind) or (types.is_timestamp(declared) and kind == pa.binary(12)):
        return times.timestamps(array, declared)
    if types.is_duration(declared) and types.is_int64(kind):
        return times.durations(array, declared.unit)
    if types.is_time64(kind):
        return times.times_of_day(array)
    result: list[Any] = array.to_numpy().tolist() if _is_number(kind) else array.to_pylist()
    return result


def _children(kind: Any) -> Iterable[Any]:
    return (kind.field(at) for at in range(kind.num_fields))


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _items(lists: Any) -> tuple[Any, list[int]]:
    """The items of all the lists, and the offsets of each list among them."""
    offsets = lists.offsets.to_numpy()
    return lists.values[int(offsets[0]) : int(offsets[-1])], (offsets - offsets[0]).tolist()


def _split(items: Any, offsets: list[int]) -> list[Any]:
    return [items[start:end] for start, end in itertools.pairwise(offsets)]


def _lists(array: Any, field: Any, as_arrays: bool) -> list[Any]:
    items, offsets = _items(array)
    declared, extension, _ = _meaning(field or array.type.value_field)
    if not (as_arrays and _is_number(items.type) and _is_number(declared)) or extension:
        return _split(_values(items, field), offsets)
    if not items.null_count:
        return _split(items.to_numpy(), offsets)
    return [_values(it, field) if it.null_count else it.to_numpy() for it in _split(items, offsets)]


def _tensors(array: Any, declared: Any, layout: dict[str, Any]) -> list[Any]:
    items, shape = _items(array)[0], layout["shape"]
    order = layout.get("permutation") or list(range(len(shape)))
    if [order[axis] for axis in order] != sorted(order):
        raise ValueError(
            f"its tensors have the permutation {order}, which Arrow's specification and pyarrow "
            "take in opposite directions; write them in C order"
        )
    kind = declared.value_type
    if items.null_count or not (_is_number(kind) or pa.types.is_boolean(kind)):
        raise ValueError("its tensors hold nulls, or values that are not numbers")
    tensors = items.to_numpy(zero_copy_only=False).reshape(len(array), *shape)
    return [tensors[row, ...].transpose(order) for row in range(len(array))]
