"""Converts a padding value to an array's dtype, and refuses a value that the dtype cannot hold."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A float dtype may round the value. Even a 4-bit float has a relative rounding error below this.
_MAX_RELATIVE_ERROR = 1 / 3


def as_item(fill: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """`fill` as a 0-d array of `dtype`. For strings and structures, 0 means the empty value."""
    if fill is np.ma.masked:
        raise ValueError("only the rows of a masked array can be padded with numpy.ma.masked")
    if dtype.kind in "SUT" or (dtype.kind == "V" and dtype.type in (np.void, np.record)):
        if type(fill) is int and fill == 0:
            return np.zeros((), dtype)
    elif dtype.hasobject:
        return np.array(fill, dtype)
    if dtype.names:
        item = np.zeros((), dtype)
        parts: Any = fill if isinstance(fill, tuple | np.void) else [fill] * len(dtype.names)
        for name, part in zip(dtype.names, parts, strict=True):
            item[name] = as_item(part, dtype[name].base)
        return item
    if dtype.kind in "Mm" and not isinstance(fill, int):
        given = np.array(fill, dtype.char)
        if given.astype(dtype).astype(given.dtype).tobytes() != given.tobytes():
            raise _refusal(fill, dtype)
        return given.astype(dtype)
    stored: NDArray[Any] = cast_exactly(fill, dtype, lambda: np.array(fill).astype(dtype))
    return stored


def cast_exactly(fill: Any, dtype: Any, convert: Callable[[], Any]) -> Any:
    """Return `convert()`, which casts `fill` to `dtype`, unless the cast changed the value.

    NumPy and torch wrap around and truncate without an error, so the result must be compared.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            stored = convert()
        held = stored.astype(np.int64) if getattr(dtype, "kind", "") in ("M", "m") else stored
        pairs = zip(np.ravel(np.array(fill, object)), held.reshape(-1).tolist(), strict=True)
        if all(_is_same(*pair) for pair in pairs):
            return stored
    except (OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise _refusal(fill, dtype) from error
    raise _refusal(fill, dtype)


def _is_same(given: Any, held: Any) -> bool:
    """Whether a cast kept a value, apart from rounding. NaN counts as equal to NaN."""
    if isinstance(held, bytes) and isinstance(given, str):
        given = given.encode()
    if given == held or (given != given and held != held):
        return True
    if not isinstance(held, float | complex | np.inexact):
        return False
    return bool(abs(held - given) < _MAX_RELATIVE_ERROR * abs(given))


def _refusal(fill: Any, dtype: Any) -> ValueError:
    return ValueError(f"values of dtype {dtype} cannot hold the fill {fill!r}: choose another")
