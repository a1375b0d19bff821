"""Looking inside the containers and records that are not dicts, lists or tuples."""

from __future__ import annotations

from collections import UserDict, UserList, deque
from types import SimpleNamespace
from typing import Any

# Where dataclasses, msgspec, attrs and pydantic list a class's fields.
_FIELD_LISTS = (
    "__dataclass_fields__",
    "__struct_fields__",
    "__attrs_attrs__",
    "__pydantic_fields__",
)


def contents(value: Any) -> list[Any]:
    """The items or field values of `value`. The list is empty for any other kind of object."""
    cls = type(value)
    if issubclass(cls, set | deque):
        return list(value)
    if issubclass(cls, SimpleNamespace | UserDict | UserList):
        return list(vars(value).values())
    for attribute in _FIELD_LISTS:
        if (fields := getattr(cls, attribute, None)) is not None:
            return [getattr(value, getattr(field, "name", field), None) for field in fields]
    return []
