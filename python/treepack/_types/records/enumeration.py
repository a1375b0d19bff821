"""Enums, which are stored by the name of the member, and flags, which are stored by value."""

from __future__ import annotations

import enum

from treepack._native import Native
from treepack._types.kind import ENUM, Kind, describe_class, native_kind

FLAVOR = ENUM


def recognises(cls: type) -> bool:
    return issubclass(cls, enum.Enum)


def make_kind(cls: type, name: str) -> Kind:
    make_native = Native.flag if issubclass(cls, enum.Flag) else Native.enumeration
    return native_kind(FLAVOR, name, make_native(cls, describe_class(cls)))
