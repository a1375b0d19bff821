"""Dataclasses, stored as a dict of their fields."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from treepack._native import Native
from treepack._types.kind import DATACLASS, Hook
from treepack._types.records.fields import constant, refuse_native_bases
from treepack._types.records.storage import stored_hooks

FLAVOR, NAME = DATACLASS, "dataclass"
recognises = dataclasses.is_dataclass


def field_names(cls: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


def hooks(cls: Any) -> tuple[Hook, Hook, Native | None]:
    refuse_native_bases(cls, object)
    defaults: dict[str, Callable[[], Any]] = {}
    for field in dataclasses.fields(cls):
        if field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory
        elif field.default is not dataclasses.MISSING:
            defaults[field.name] = constant(field.default)
    return stored_hooks(cls, field_names(cls), defaults)
