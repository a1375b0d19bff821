"""Named tuples, stored as a dict of their fields."""

from __future__ import annotations

from typing import Any

from treepack._native import Native
from treepack._types.kind import (
    NAMED_TUPLE,
    Hook,
    describe_class,
)
from treepack._types.records.fields import (
    complete,
    constant,
    disposable_attributes,
    native_record,
    refuse_attributes,
    refuse_native_bases,
)
from treepack.errors import PackError

FLAVOR, NAME = NAMED_TUPLE, "named tuple"
_EVERYTHING = slice(None)


def recognises(cls: type) -> bool:
    return issubclass(cls, tuple) and isinstance(getattr(cls, "_fields", None), tuple)


def hooks(cls: Any) -> tuple[Hook, Hook, Native | None]:
    refuse_native_bases(cls, tuple)
    names: tuple[str, ...] = cls._fields
    defaults = {name: constant(v) for name, v in getattr(cls, "_field_defaults", {}).items()}
    has_dict, disposable = bool(cls.__dictoffset__), disposable_attributes(cls)
    as_tuple = tuple.__getitem__

    def encode(value: Any) -> dict[str, Any]:
        if has_dict:
            refuse_attributes(cls, vars(value).keys() - disposable)
        # As a plain tuple: a subclass may iterate over something else.
        items = as_tuple(value, _EVERYTHING)
        if len(items) != len(names):
            raise PackError(f"this {describe_class(cls)} does not have one item for each field")
        return dict(zip(names, items))  # noqa: B905 - `strict=` would double the time

    def decode(state: Any) -> Any:
        if type(state) is not dict or tuple(state) != names:
            state = complete(cls, state, names, defaults)
        return tuple.__new__(cls, state.values())

    return encode, decode, native_record(cls, names, encode)
