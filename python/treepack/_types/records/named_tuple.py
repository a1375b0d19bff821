"""Named tuples, which are stored as a dict of their fields."""

from __future__ import annotations

from typing import Any

from treepack._types.kind import NAMED_TUPLE, Kind, default_name, native_kind
from treepack._types.records.fields import (
    Defaults,
    Hints,
    TypedRecord,
    constant,
    native_record,
    refuse_native_bases,
)

FLAVOR = NAMED_TUPLE


def recognises(cls: type) -> bool:
    return issubclass(cls, tuple) and isinstance(getattr(cls, "_fields", None), tuple)


def make_kind(cls: Any, name: str) -> Kind:
    refuse_native_bases(cls, tuple)
    return native_kind(FLAVOR, name, native_record(cls, cls._fields, _defaults(cls)))


def typed_record(cls: Any, hints: Hints) -> TypedRecord:
    kind = make_kind(cls, default_name(cls))
    return TypedRecord.native(kind, cls._fields, _defaults(cls), hints(cls._fields))


def _defaults(cls: Any) -> Defaults:
    return {name: constant(value) for name, value in getattr(cls, "_field_defaults", {}).items()}
