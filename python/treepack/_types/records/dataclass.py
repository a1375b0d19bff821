"""Dataclasses, which are stored as a dict of their fields."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

from treepack._types.kind import DATACLASS, Kind, default_name, native_kind
from treepack._types.records.fields import (
    Defaults,
    Hints,
    TypedRecord,
    constant,
    ignoring_record,
    native_record,
    refuse_native_bases,
)

FLAVOR = DATACLASS
recognises = dataclasses.is_dataclass


def field_names(cls: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


def make_kind(cls: Any, name: str) -> Kind:
    refuse_native_bases(cls, object)
    return native_kind(FLAVOR, name, native_record(cls, field_names(cls), _defaults(cls)))


def typed_record(cls: Any, hints: Hints) -> TypedRecord:
    kind, names = make_kind(cls, default_name(cls)), field_names(cls)
    if hasattr(cls, "__post_init__"):
        _refuse_init_vars(cls)
    record = TypedRecord.native(kind, names, _defaults(cls), hints(names))
    if validator := vars(cls).get("__pydantic_validator__"):
        return TypedRecord(
            record.types,
            record.required,
            check=lambda it: validator.validate_python(it, by_alias=False, by_name=True),
        )
    return _with_post_init(cls, record) if hasattr(cls, "__post_init__") else record


def _refuse_init_vars(cls: Any) -> None:
    """With a default in place of the sender's value, `__post_init__` would build another record."""
    others = cls.__dataclass_fields__.keys() - field_names(cls)
    if variables := others & inspect.signature(cls).parameters.keys():
        raise TypeError(
            f"no frame holds the InitVar {cls.__name__}.{min(variables)}, which __post_init__ "
            "needs: make it a field"
        )


def _with_post_init(cls: Any, record: TypedRecord) -> TypedRecord:
    """`__post_init__` may set the fields that have `init=False`, so a frame may lack those."""
    computed = [it.name for it in dataclasses.fields(cls) if not it.init]
    defaults = ignoring_record(_defaults(cls))
    return record.with_late_fields(cls, defaults, computed, cls.__post_init__)


def _defaults(cls: Any) -> Defaults:
    defaults: Defaults = {}
    for field in dataclasses.fields(cls):
        if field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory
        elif field.default is not dataclasses.MISSING:
            defaults[field.name] = constant(field.default)
    return defaults
