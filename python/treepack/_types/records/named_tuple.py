"""Named tuples, which are stored as a dict of their fields."""

from __future__ import annotations

from typing import Any

from treepack._types.kind import NAMED_TUPLE, Kind, native_kind
from treepack._types.records.fields import constant, native_record, refuse_native_bases

FLAVOR = NAMED_TUPLE


def recognises(cls: type) -> bool:
    return issubclass(cls, tuple) and isinstance(getattr(cls, "_fields", None), tuple)


def make_kind(cls: Any, name: str) -> Kind:
    refuse_native_bases(cls, tuple)
    values = getattr(cls, "_field_defaults", {})
    defaults = {field: constant(value) for field, value in values.items()}
    return native_kind(FLAVOR, name, native_record(cls, cls._fields, defaults))
