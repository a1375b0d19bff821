"""Enums, stored by the name of a member, and flags, stored by value."""

from __future__ import annotations

import enum
from typing import Any

from treepack._native import Native
from treepack._types.kind import (
    ENUM,
    USE_HOOKS,
    Hook,
    damaged,
    describe_class,
    quote,
)
from treepack.errors import PackError, UnpackError

FLAVOR, NAME = ENUM, "enum"
# Python spells out an unknown flag's value in decimal, which takes quadratic time.
_FLAG_BITS = 4096


def recognises(cls: type) -> bool:
    return issubclass(cls, enum.Enum)


def hooks(cls: Any) -> tuple[Hook, Hook, Native | None]:
    if issubclass(cls, enum.Flag):
        return *_flag_hooks(cls), None
    members = {name: it for name, it in cls.__members__.items() if it._name_ == name}
    return *_enum_hooks(cls), Native.enumeration(members)


def _enum_hooks(cls: type[enum.Enum]) -> tuple[Hook, Hook]:
    members, label = cls.__members__, describe_class(cls)

    def encode(member: enum.Enum) -> str:
        name = getattr(member, "_name_", "")
        if members.get(name) is not member:
            raise PackError(f"this {label} is not one of the enum's members: {USE_HOOKS}")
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
            raise PackError(f"a flag may have at most {_FLAG_BITS} bits: {USE_HOOKS}")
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
