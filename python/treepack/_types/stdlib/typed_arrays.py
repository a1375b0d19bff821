"""The standard library's `array`."""

from __future__ import annotations

import array
from typing import Any

import numpy as np

from treepack._types.kind import checked_tuple, damaged, value_kind
from treepack.errors import UnpackError

_NAME = "array.array"
# The typecodes of arrays of characters, which are stored as a `str`.
_TEXT = "u", "w"


def _encode(items: array.array[Any]) -> Any:
    code = items.typecode
    return code, items.tounicode() if code in _TEXT else np.frombuffer(items, code)


def _cost(state: Any) -> int:
    code, items = checked_tuple(state, _NAME, str, None)
    if type(items) is not (str if code in _TEXT else np.ndarray):
        raise damaged(_NAME)
    return 4 * len(items) if isinstance(items, str) else int(items.nbytes)


def _decode(state: Any) -> array.array[Any]:
    code, items = state
    if code in _TEXT:
        return array.array(code, items)
    result = array.array(code)
    if items.ndim != 1 or items.dtype.kind != np.dtype(code).kind:
        raise damaged(_NAME)
    # The sender's items may be wider than ours, since the size of a C long depends on the system.
    converted = items.astype(code, copy=False)
    if converted is not items and not np.array_equal(converted, items, equal_nan=True):
        raise UnpackError(f"an array of typecode {code!r} cannot hold these values on this system")
    result.frombytes(converted.view(np.uint8).data)
    return result


KINDS = {array.array: value_kind(_NAME, _encode, _decode, feature="more types", cost=_cost)}
