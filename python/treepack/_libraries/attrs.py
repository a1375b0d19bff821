"""The classes of attrs, stored as dataclasses are."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import attr

from treepack._native import Native
from treepack._types.kind import DATACLASS, Hook
from treepack._types.records.fields import constant, refuse_native_bases
from treepack._types.records.storage import stored_hooks

FLAVOR = DATACLASS
recognises = attr.has
_HASH = "_attrs_cached_hash"


def field_names(cls: Any) -> tuple[str, ...]:
    return tuple(field.name for field in cls.__attrs_attrs__)


def hooks(cls: Any) -> tuple[Hook, Hook, Native | None]:
    refuse_native_bases(cls, object)
    defaults: dict[str, Callable[[], Any]] = {}
    for field in cls.__attrs_attrs__:
        if isinstance(field.default, attr.Factory):
            if not field.default.takes_self:
                defaults[field.name] = field.default.factory
        elif field.default is not attr.NOTHING:
            defaults[field.name] = constant(field.default)
    caches = {_HASH, *_cached_properties(cls)}
    encode, decode, native = stored_hooks(cls, field_names(cls), defaults, caches)
    if _HASH not in getattr(getattr(cls.__hash__, "__code__", None), "co_names", ()):
        return encode, decode, native

    def decode_with_no_hash(state: Any) -> Any:
        value = decode(state)
        object.__setattr__(value, _HASH, None)
        return value

    return encode, decode_with_no_hash, None


def _cached_properties(cls: type) -> list[str]:
    """attrs turns each into a slot, which the `__getattr__` that it writes fills."""
    getters = (vars(base).get("__getattr__") for base in cls.__mro__)
    signatures = (inspect.signature(it).parameters for it in getters if inspect.isfunction(it))
    found = (it["cached_properties"].default for it in signatures if "cached_properties" in it)
    return [name for properties in found for name in properties]
