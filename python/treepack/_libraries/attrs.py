"""attrs classes, which are stored as dataclasses are.

attrs keeps two sorts of cache on an instance: its hash, and the values of cached properties. They
are not part of the value, so they must be told apart from attributes that would be lost. From attrs
25.4, the public `attrs.inspect` tells. Older versions have no such call, and only for them does
this file look into the methods that attrs generates.
"""

from __future__ import annotations

import inspect
from types import MemberDescriptorType
from typing import Any

import attr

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

try:
    from attrs import inspect as _inspect_class
except ImportError:
    _inspect_class = None  # type: ignore[assignment]

FLAVOR = DATACLASS
recognises = attr.has
# The attribute in which `cache_hash=True` keeps the hash. `__hash__` fails unless it has been set
# to None, and no public call does that without running `__init__`. If attrs renames the attribute,
# such classes are refused.
_HASH_CACHE = "_attrs_cached_hash"


def field_names(cls: Any) -> tuple[str, ...]:
    return tuple(field.name for field in cls.__attrs_attrs__)


def make_kind(cls: Any, name: str) -> Kind:
    refuse_native_bases(cls, object)
    decorated = [base for base in cls.__mro__ if "__attrs_attrs__" in vars(base)]
    caches = {_HASH_CACHE}.union(*map(_cache_slots, decorated))
    # A class can inherit a caching `__hash__`, or override one and still call it.
    hashers = (base for base in decorated if base is decorated[0] or base.__hash__ is cls.__hash__)
    cleared = [_HASH_CACHE] if any(map(_caches_hash, hashers)) else []
    native = native_record(cls, field_names(cls), _defaults(cls), caches=caches, cleared=cleared)
    return native_kind(FLAVOR, name, native)


def typed_record(cls: Any, hints: Hints) -> TypedRecord:
    """Validators run, and converters do not: a stored value has been converted already."""
    fields, kind = cls.__attrs_attrs__, make_kind(cls, default_name(cls))
    types = {field.name: field.type or Any for field in fields} | hints(field_names(cls))
    validate = attr.validate if any(field.validator for field in fields) else None
    post_init = getattr(cls, "__attrs_post_init__", None)
    checks = validate, post_init
    record = TypedRecord.native(kind, field_names(cls), _defaults(cls), types, checks)
    late = [
        it
        for it in fields
        if it.name in record.required and (it.default is not attr.NOTHING or not it.init)
    ]
    if not late:
        return record
    defaults = ignoring_record(_defaults(cls))
    defaults |= {it.name: it.default.factory for it in late if it.default is not attr.NOTHING}

    def finish(instance: Any) -> None:
        # As in attrs' own `__init__`, a field that has no value yet is not validated.
        for field in fields:
            if field.validator and hasattr(instance, field.name):
                field.validator(instance, field, getattr(instance, field.name))
        if post_init:
            post_init(instance)
        if _caches_hash(cls):
            object.__setattr__(instance, _HASH_CACHE, None)

    return record.with_late_fields(cls, defaults, [it.name for it in late], finish)


def _defaults(cls: Any) -> Defaults:
    defaults: Defaults = {}
    for field in cls.__attrs_attrs__:
        if isinstance(field.default, attr.Factory):
            if not field.default.takes_self:
                defaults[field.name] = field.default.factory
        elif field.default is not attr.NOTHING:
            defaults[field.name] = constant(field.default)
    return defaults


def _caches_hash(cls: type) -> bool:
    """Whether attrs decorated this class with `cache_hash=True`."""
    if _inspect_class is None:
        code = getattr(vars(cls).get("__hash__"), "__code__", None)
        return code is not None and _HASH_CACHE in code.co_names
    hashability = _inspect_class(cls).hashability
    return hashability is hashability.HASHABLE_CACHED


def _cache_slots(cls: type) -> set[str]:
    """The slots that attrs added to this class for its cached properties."""
    if _inspect_class is None:
        # The generated `__getattr__` has their names as the default of a parameter.
        getter = vars(cls).get("__getattr__")
        parameters = inspect.signature(getter).parameters if inspect.isfunction(getter) else None
        parameter = parameters and parameters.get("cached_properties")
        return set(parameter.default) if parameter else set()
    if not _inspect_class(cls).is_slotted:
        return set()
    # attrs wrote this class's `__slots__`, so any that is not a field is one of its caches.
    slots = {name for name, slot in vars(cls).items() if type(slot) is MemberDescriptorType}
    return slots - set(field_names(cls))
