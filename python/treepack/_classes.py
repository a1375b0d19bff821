"""Dataclasses, named tuples and enums, which are stored by name and need no hooks."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

from treepack._hooks import DATACLASS, ENUM, NAMED_TUPLE, damaged, describe_class, quote
from treepack.errors import PackError, UnpackError

Hook = Callable[[Any], Any]

KINDS = {DATACLASS: "dataclass", NAMED_TUPLE: "named tuple", ENUM: "enum"}
# Python spells out an unknown flag's value in decimal, which takes quadratic time.
_FLAG_BITS = 4096
_EVERYTHING = slice(None)
_USE_HOOKS = "register the class with encode and decode hooks"


def flavor_of(cls: type) -> int | None:
    if issubclass(cls, enum.Enum):
        return ENUM
    if issubclass(cls, tuple) and isinstance(getattr(cls, "_fields", None), tuple):
        return NAMED_TUPLE
    return DATACLASS if dataclasses.is_dataclass(cls) else None


@functools.lru_cache(maxsize=1024)
def hooks(cls: type) -> tuple[Hook, Hook]:
    """The encode and decode hooks of a class that has a flavor."""
    if issubclass(cls, enum.Flag):
        return _flag_hooks(cls)
    if issubclass(cls, enum.Enum):
        return _enum_hooks(cls)
    if flavor_of(cls) == NAMED_TUPLE:
        return _named_tuple_hooks(cls)
    return _dataclass_hooks(cls)


def _enum_hooks(cls: type[enum.Enum]) -> tuple[Hook, Hook]:
    members, label = cls.__members__, describe_class(cls)

    def encode(member: enum.Enum) -> str:
        name = getattr(member, "_name_", "")
        if members.get(name) is not member:
            raise PackError(f"this {label} is not one of the enum's members: {_USE_HOOKS}")
        return name

    def decode(name: Any) -> enum.Enum:
        if type(name) is not str or name not in members:
            raise UnpackError(f"enum {label} has no member {quote(name)}")
        return members[name]

    return encode, decode


def _flag_hooks(cls: type[enum.Flag]) -> tuple[Hook, Hook]:
    label = describe_class(cls)

    def encode(flag: enum.Flag) -> int:
        value = int(flag._value_)
        if value.bit_length() > _FLAG_BITS:
            raise PackError(f"a flag may have at most {_FLAG_BITS} bits: {_USE_HOOKS}")
        return value

    def decode(value: Any) -> enum.Flag:
        if type(value) is not int or value.bit_length() > _FLAG_BITS:
            raise damaged(label)
        flag = cls(value)
        # Depending on its `boundary`, a flag drops the bits it does not know or turns into an int.
        if type(flag) is not cls or flag._value_ != value:
            raise UnpackError(f"flag {label} cannot hold the value {value}")
        return flag

    return encode, decode


def _named_tuple_hooks(cls: Any) -> tuple[Hook, Hook]:
    _refuse_native_bases(cls, tuple)
    names: tuple[str, ...] = cls._fields
    defaults = {name: _constant(v) for name, v in getattr(cls, "_field_defaults", {}).items()}
    has_dict, disposable = bool(cls.__dictoffset__), _disposable_attributes(cls)
    as_tuple = tuple.__getitem__

    def encode(value: Any) -> dict[str, Any]:
        if has_dict:
            _refuse_attributes(cls, vars(value).keys() - disposable)
        # As a plain tuple: a subclass may iterate over something else.
        items = as_tuple(value, _EVERYTHING)
        if len(items) != len(names):
            raise PackError(f"this {describe_class(cls)} does not have one item for each field")
        return dict(zip(names, items))  # noqa: B905 - `strict=` would double the time

    def decode(state: Any) -> Any:
        if type(state) is not dict or tuple(state) != names:
            state = _complete(cls, state, names, defaults)
        return tuple.__new__(cls, state.values())

    return encode, decode


def _dataclass_hooks(cls: Any) -> tuple[Hook, Hook]:
    _refuse_native_bases(cls, object)
    fields = dataclasses.fields(cls)
    names = tuple(field.name for field in fields)
    defaults: dict[str, Callable[[], Any]] = {}
    for field in fields:
        if field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory
        elif field.default is not dataclasses.MISSING:
            defaults[field.name] = _constant(field.default)
    slots = {
        name: slot
        for base in reversed(cls.__mro__)
        for name, slot in vars(base).items()
        if type(slot) is MemberDescriptorType
    }
    has_dict = bool(cls.__dictoffset__)
    allowed = _disposable_attributes(cls) | set(names)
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
        _refuse_attributes(cls, stored.keys() - allowed)
        return {name: stored[name] if name in stored else _unset(cls, name) for name in names}

    def encode_dict(value: Any) -> Any:
        stored = value.__dict__
        return stored if tuple(stored) == names else encode_any(value)

    def decode_any(state: Any) -> Any:
        if type(state) is not dict or tuple(state) != names:
            state = _complete(cls, state, names, defaults)
        value = new(cls)
        for name, item in state.items():
            if name in slots:
                slots[name].__set__(value, item)
            elif has_dict:
                value.__dict__[name] = item
        return value

    def decode_dict(state: Any) -> Any:
        if type(state) is not dict or tuple(state) != names:
            state = _complete(cls, state, names, defaults)
        value = new(cls)
        set_attribute(value, "__dict__", state)
        return value

    return (encode_dict, decode_dict) if has_dict and not slots else (encode_any, decode_any)


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value


def _disposable_attributes(cls: type) -> set[str]:
    """Attributes that are no part of an instance's value: caches, and the `[int]` of `Box[int]`."""
    return {"__orig_class__"} | {
        name
        for base in cls.__mro__
        for name, attribute in vars(base).items()
        if isinstance(attribute, functools.cached_property)
    }


def _refuse_attributes(cls: type, extra: Iterable[Any]) -> None:
    if listed := ", ".join(sorted(map(repr, extra))):
        raise PackError(
            f"this {describe_class(cls)} has attributes beyond its fields, which would be lost "
            f"({listed}): make them fields, or {_USE_HOOKS}"
        )


def _refuse_native_bases(cls: type, expected: type) -> None:
    """A base that is written in C keeps a state of its own, which is in no field."""
    for base in cls.__mro__[:-1]:
        if base is not expected and isinstance(vars(base).get("__new__"), BuiltinFunctionType):
            raise PackError(
                f"{describe_class(cls)} is also a {describe_class(base)}, and that part "
                f"would be lost: {_USE_HOOKS}"
            )


def _unset(cls: type, name: str) -> Any:
    """A field that the instance does not store: `init=False` leaves its default on the class."""
    default = inspect.getattr_static(cls, name, dataclasses.MISSING)
    if default is dataclasses.MISSING or hasattr(type(default), "__get__"):
        raise PackError(
            f"this {describe_class(cls)} stores no value for its field {name!r}: "
            f"set it, or {_USE_HOOKS}"
        )
    return default


def _complete(
    cls: type, state: Any, names: tuple[str, ...], defaults: Mapping[str, Callable[[], Any]]
) -> dict[str, Any]:
    """The fields in the class's order, from a frame written for another version of the class."""
    label = describe_class(cls)
    if type(state) is not dict:
        raise damaged(label)
    for name in state:
        if type(name) is not str or name not in names:
            raise UnpackError(f"the frame has a field {quote(name)} that {label} lacks: add it")
    for name in names:
        if name not in state and name not in defaults:
            raise UnpackError(f"the frame lacks the field {name!r} of {label}: give it a default")
    return {name: state[name] if name in state else defaults[name]() for name in names}
