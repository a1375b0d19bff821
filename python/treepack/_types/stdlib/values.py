"""`complex`, `range` and `slice`."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from treepack._types.kind import (
    Kind,
    checked_tuple,
    damaged,
    scalar_kind,
    value_kind,
)
from treepack.errors import PackError

# `range()` divides its arguments to find its length, which takes quadratic time for long ints.
_MAX_RANGE_BITS = 4096

_bounds = attrgetter("start", "stop", "step")


def _decode_complex(state: Any) -> complex:
    if len(state) == 2:
        real, imag = state
        if type(real) is float and type(imag) is float:
            return complex(real, imag)
    raise damaged("complex")


def _encode_range(value: range) -> Any:
    start, stop, step = state = _bounds(value)
    if (abs(start) | abs(stop) | abs(step)) >> _MAX_RANGE_BITS:
        raise PackError(f"a range's bounds may have at most {_MAX_RANGE_BITS} bits")
    return state


def _decode_range(state: Any) -> range:
    if len(state) == 3:
        start, stop, step = state
        are_ints = type(start) is type(stop) is type(step) is int
        if are_ints and not (abs(start) | abs(stop) | abs(step)) >> _MAX_RANGE_BITS:
            return range(start, stop, step)
    raise damaged("range")


def _decode_slice(state: Any) -> slice:
    return slice(*checked_tuple(state, "slice", None, None, None))


KINDS: dict[type, Kind] = {
    complex: scalar_kind("complex", attrgetter("real", "imag"), _decode_complex, tuple),
    range: scalar_kind("range", _encode_range, _decode_range, tuple),
    slice: value_kind("slice", _bounds, _decode_slice),
}
