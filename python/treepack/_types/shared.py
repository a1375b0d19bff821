"""Wrappers for a built-in value that appears several times in a tree, and must stay one object.

The encoder stores the wrapped value once, and a reference to it at each other place.
"""

from __future__ import annotations

from typing import Any

from treepack._types.kind import Kind, container_kind, value_kind


def _itself(value: Any, _extra: None = None) -> Any:
    return value


# There are two wrappers, because a view reads a container's items lazily, but builds any other
# value whole.
CONTAINER = container_kind(
    "shared", _itself, _itself, extra=lambda _: None, feature="shared values", shared=True
)
VALUE = value_kind("shared", _itself, _itself, feature="shared values", shared=True)
KINDS: dict[type, Kind] = {}
OTHER_KINDS = CONTAINER, VALUE
