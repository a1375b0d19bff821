"""Numbers, ranges, UUIDs and paths of the standard library."""

from __future__ import annotations

import decimal
from operator import attrgetter
from pathlib import PosixPath, PurePath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any
from uuid import UUID, SafeUUID

from treepack._native import Native
from treepack._types.kind import (
    VALUE,
    Kind,
    cost_per_character,
    damaged,
    native_kind,
    parts,
    value_kind,
)
from treepack.errors import PackError, UnpackError

# `range()` divides its arguments to find its length, which takes quadratic time for long ints.
_MAX_RANGE_BITS = 4096
# The thread's own context could round a value, change the case of its "E", or turn bad text into
# NaN. This one holds every `Decimal` exactly, and raises for any text that it would have to change.
_EXACT_CONTEXT = decimal.Context(
    prec=decimal.MAX_PREC,
    Emin=decimal.MIN_EMIN,
    Emax=decimal.MAX_EMAX,
    capitals=1,
    clamp=0,
    traps=[decimal.InvalidOperation, decimal.Inexact, decimal.Rounded, decimal.Clamped],
)
_DECIMAL = Native.from_functions(
    "Decimal",
    _EXACT_CONTEXT.to_sci_string,
    _EXACT_CONTEXT.create_decimal,
    str,
    invalid=decimal.DecimalException,
    cost_per_character=1,
)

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
    if max(map(int.bit_length, parts(state, "range", int, int, int))) > _MAX_RANGE_BITS:
        raise damaged("range")
    return range(*state)


def _decode_slice(state: Any) -> slice:
    return slice(*parts(state, "slice", None, None, None))


def _encode_windows_path(path: PurePath) -> str:
    # Some Windows paths parse differently as text: the part "c:" would become a drive.
    text = str(path)
    if type(path)(text).parts != path.parts:
        raise PackError(f"the path with parts {path.parts} reads differently as text: {text!r}")
    return text


def _path_kind(cls: type[PurePath]) -> Kind:
    name = cls.__name__

    def decode(text: Any) -> PurePath:
        if type(text) is not str:
            raise damaged(name)
        try:
            return cls(text)
        except NotImplementedError:
            raise UnpackError(
                f"a {name} cannot be made on this system: the sender can pack a Pure{name}"
            ) from None

    encode = _encode_windows_path if issubclass(cls, PureWindowsPath) else str
    return value_kind(name, encode, decode, cost=cost_per_character(8))


KINDS: dict[type, Kind] = {
    complex: value_kind("complex", attrgetter("real", "imag"), _decode_complex),
    range: value_kind("range", _encode_range, _decode_range),
    slice: value_kind("slice", _bounds, _decode_slice),
    decimal.Decimal: native_kind(VALUE, "Decimal", _DECIMAL),
    UUID: native_kind(VALUE, "UUID", Native.uuid(UUID, SafeUUID)),
    **{cls: _path_kind(cls) for cls in (PurePosixPath, PureWindowsPath, PosixPath, WindowsPath)},
}
