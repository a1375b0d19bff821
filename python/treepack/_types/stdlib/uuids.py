"""`UUID`, which is converted in Rust: see src/types/uuids.rs."""

from __future__ import annotations

from uuid import UUID, SafeUUID

from treepack._native import Native
from treepack._types.kind import (
    VALUE,
    Kind,
    native_kind,
)

KINDS: dict[type, Kind] = {UUID: native_kind(VALUE, "UUID", Native.uuid(UUID, SafeUUID))}
