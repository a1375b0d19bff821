"""`complex`, `range` and `slice`."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from treepack._types.kind import (
    Kind,
    checked_tuple,
    damaged,
    value_kind,
)
from treepack.errors import PackError

# `range()` divides its arguments to find its length, which takes quadratic time for long ints.
_MAX_RANGE_BITS = 4096

_bounds = attrgetter("start", "stop", "step")


def _decode_complex(state: Any) -> complex:
    if type(state) is tuple and len(state) == 2:
        real, imag = state
        if type(real) is float and type(imag) is float:
            return complex(real, imag)
    raise damaged("complex")


def _encode_range(value: range) -> Any:
    state = _bounds(value)
    if max(map(int.bit_length, state)) > _MAX_RANGE_BITS:
        raise PackError(f"a range's bounds may have at most {_MAX_RANGE_BITS} bits")
    return state


def _decode_range(state: Any) -> range:
    if max(map(int.bit_length, checked_tuple(state, "range", int, int, int))) > _MAX_RANGE_BITS:
        raise damaged("range")
    return range(*state)


def _decode_slice(state: Any) -> slice:
    return slice(*checked_tuple(state, "slice", None, None, None))


KINDS: dict[type, Kind] = {
    complex: value_kind("complex", attrgetter("real", "imag"), _decode_complex),
    range: value_kind("range", _encode_range, _decode_range),
    slice: value_kind("slice", _bounds, _decode_slice),
}
