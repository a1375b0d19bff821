"""Dataclasses, which are stored as a dict of their fields."""

from __future__ import annotations

import dataclasses
from typing import Any

from treepack._types.kind import DATACLASS, Kind, native_kind
from treepack._types.records.fields import Defaults, constant, native_record, refuse_native_bases

FLAVOR = DATACLASS
recognises = dataclasses.is_dataclass


def field_names(cls: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


def make_kind(cls: Any, name: str) -> Kind:
    refuse_native_bases(cls, object)
    defaults: Defaults = {}
    for field in dataclasses.fields(cls):
        if field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory
        elif field.default is not dataclasses.MISSING:
            defaults[field.name] = constant(field.default)
    return native_kind(FLAVOR, name, native_record(cls, field_names(cls), defaults))
