"""Records whose fields are in a `__dict__` or in slots, stored as a dict of those fields."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from types import MemberDescriptorType
from typing import Any

from treepack._native import Native
from treepack._types.kind import USE_HOOKS, Hook, describe_class
from treepack._types.records.fields import (
    complete,
    disposable_attributes,
    native_record,
    refuse_attributes,
)
from treepack.errors import PackError


def slots_of(cls: type) -> dict[str, Any]:
    return {
        name: slot
        for base in reversed(cls.__mro__)
        for name, slot in vars(base).items()
        if type(slot) is MemberDescriptorType
    }


def stored_hooks(
    cls: Any,
    names: tuple[str, ...],
    defaults: Mapping[str, Callable[[], Any]],
    caches: Collection[str] = (),
) -> tuple[Hook, Hook, Native | None]:
    """`caches` are attributes that are no part of the value, and are left unset."""
    slots = {name: slot for name, slot in slots_of(cls).items() if name not in caches}
    has_dict = bool(cls.__dictoffset__)
    allowed = disposable_attributes(cls) | {*names, *caches}
    new, set_attribute = object.__new__, object.__setattr__

    # Storage is read and written directly, so no property or `__setattr__` converts a value twice.
    def encode_any(value: Any) -> dict[str, Any]:
        stored = dict(value.__dict__) if has_dict else {}
        for name, slot in slots.items():
            try:
                stored[name] = slot.__get__(value)
            except AttributeError:
                continue
        if tuple(stored) == names:
            return stored
        refuse_attributes(cls, stored.keys() - allowed)
        return {name: stored[name] if name in stored else _unset(cls, name) for name in names}

    def encode_dict(value: Any) -> Any:
        stored = value.__dict__
        return stored if tuple(stored) == names else encode_any(value)

    def decode_any(state: Any) -> Any:
        if type(state) is not dict or tuple(state) != names:
            state = complete(cls, state, names, defaults)
        value = new(cls)
        for name, item in state.items():
            if name in slots:
                slots[name].__set__(value, item)
            elif has_dict:
                value.__dict__[name] = item
        return value

    def decode_dict(state: Any) -> Any:
        if type(state) is not dict or tuple(state) != names:
            state = complete(cls, state, names, defaults)
        value = new(cls)
        set_attribute(value, "__dict__", state)
        return value

    if has_dict and not slots:
        return encode_dict, decode_dict, native_record(cls, names, encode_dict)
    is_slotted = slots.keys() == set(names)
    native = native_record(cls, names, encode_any, map(slots.get, names)) if is_slotted else None
    return encode_any, decode_any, native


def _unset(cls: type, name: str) -> Any:
    """A field that the instance does not store: `init=False` leaves its default on the class."""
    default = inspect.getattr_static(cls, name, dataclasses.MISSING)
    if default is dataclasses.MISSING or hasattr(type(default), "__get__"):
        raise PackError(
            f"this {describe_class(cls)} stores no value for its field {name!r}: "
            f"set it, or {USE_HOOKS}"
        )
    return default
