"""Wrappers that store any built-in value once, so that it is one object wherever it is met."""

from __future__ import annotations

from typing import Any

from treepack._types.kind import Kind, container_kind, value_kind


def _itself(value: Any, _extra: None = None) -> Any:
    return value


# A view reads the content of a container, and takes any other value as a leaf.
CONTAINER = container_kind(
    "shared", _itself, _itself, extra=lambda _: None, feature="shared values", shared=True
)
VALUE = value_kind("shared", _itself, _itself, feature="shared values", shared=True)
KINDS: dict[type, Kind] = {}
OTHER_KINDS = CONTAINER, VALUE
