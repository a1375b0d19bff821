"""Numbers, ranges, UUIDs and paths of the standard library."""

from __future__ import annotations

import decimal
from operator import attrgetter
from pathlib import PosixPath, PurePath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any
from uuid import UUID, SafeUUID

from treepack._native import Native
from treepack._types.kind import (
    Kind,
    cost_per_character,
    damaged,
    parts,
    value_kind,
)
from treepack.errors import PackError, UnpackError

# Making a range divides its bounds, which takes quadratic time.
_RANGE_BITS = 4096
# The caller's context could change the exponent's letter, or turn bad text into NaN.
_DECIMAL_CONTEXT = decimal.Context(capitals=1, traps=[decimal.InvalidOperation])
# Quicker than the constructor. Text that it would change in any way is an error.
_EXACT_CONTEXT = decimal.Context(
    prec=decimal.MAX_PREC,
    Emin=decimal.MIN_EMIN,
    Emax=decimal.MAX_EMAX,
    clamp=0,
    traps=list(_DECIMAL_CONTEXT.traps),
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
    if max(map(int.bit_length, state)) > _RANGE_BITS:
        raise PackError(f"a range's bounds may have at most {_RANGE_BITS} bits")
    return state


def _decode_range(state: Any) -> range:
    if max(map(int.bit_length, parts(state, "range", int, int, int))) > _RANGE_BITS:
        raise damaged("range")
    return range(*state)


def _decode_slice(state: Any) -> slice:
    return slice(*parts(state, "slice", None, None, None))


def _decode_decimal(text: Any) -> decimal.Decimal:
    if type(text) is not str:
        raise damaged("Decimal")
    try:
        return decimal.Decimal(text, _DECIMAL_CONTEXT)
    except decimal.InvalidOperation:
        raise damaged("Decimal") from None


def _encode_uuid(value: UUID) -> Any:
    return value.bytes, value.is_safe._value_


_SAFETY = {member.value: member for member in SafeUUID}


def _decode_uuid(state: Any) -> UUID:
    if type(state) is tuple and len(state) == 2:
        raw, safety = state
        if type(raw) is bytes and (safety is None or (type(safety) is int and safety in _SAFETY)):
            return UUID(bytes=raw, is_safe=_SAFETY[safety])
    raise damaged("UUID")


def _encode_windows_path(path: PurePath) -> str:
    text = str(path)
    if type(path)(text).parts != path.parts:
        raise PackError(f"the path with parts {path.parts} reads differently as text: {text!r}")
    return text


def _path(cls: type[PurePath]) -> Kind:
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
    decimal.Decimal: value_kind(
        "Decimal",
        _DECIMAL_CONTEXT.to_sci_string,
        _decode_decimal,
        cost=cost_per_character(1),
        native=Native.called(_DECIMAL_CONTEXT.to_sci_string, _EXACT_CONTEXT.create_decimal, str, 1),
    ),
    UUID: value_kind(
        "UUID", _encode_uuid, _decode_uuid, native=Native.uuid(UUID, SafeUUID.unknown)
    ),
    **{cls: _path(cls) for cls in (PurePosixPath, PureWindowsPath, PosixPath, WindowsPath)},
}
