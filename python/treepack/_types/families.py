"""Finds the kind of a user-defined class that needs no hooks: a record or an enum.

Such classes come in *families*, such as dataclasses and pydantic's models. The table names a module
for each family as `records`, and that module defines:

- `FLAVOR`: the flavor with which the family is stored.
- `recognises(cls)`: whether a class belongs to the family.
- `make_kind(cls, name)`: the kind that stores the class under `name`.
- `field_names(cls)`, if the flavor is `DATACLASS`.
- `typed_record(cls, hints)`, unless it is `ENUM`: how `type=` builds the class. `hints(names)`
  gives the annotations of those fields.
- `constraint(cls, note)`, if its entry has `notes`.
- `find_parametrized(origin, name)`, if subscripting a generic class makes a new class.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from treepack._types import table
from treepack._types.kind import Kind
from treepack._types.records.fields import Hints, TypedRecord

# A class with no family is not cached, since a decorator can still make it a dataclass.
_family_by_class: weakref.WeakKeyDictionary[type, Any] = weakref.WeakKeyDictionary()


def _family(cls: type) -> Any:
    """The module of the first family in the table that `cls` belongs to, or None."""
    if known := _family_by_class.get(cls):
        return known
    # `hasattr` would run a metaclass's `__getattr__`, which may claim to have every marker.
    namespaces = [vars(base) for base in (*cls.__mro__, *inspect.getmro(type(cls)))]
    for entry in table.TABLE:
        if entry.records and any(entry.records.marker in names for names in namespaces):
            family = table.load(entry.records.module)
            if family.recognises(cls):
                _family_by_class[cls] = family
                return family
    return None


def flavor_of(cls: type) -> int | None:
    """The flavor of a record or enum class. None for any other class."""
    return getattr(_family(cls), "FLAVOR", None)


def field_names(cls: type) -> list[str]:
    """The field names of a class whose flavor is `DATACLASS`."""
    return list(_family(cls).field_names(cls))


def typed_record(cls: type, hints: Hints) -> TypedRecord:
    record: TypedRecord = _family(cls).typed_record(cls, hints)
    return record


def constraint(cls: type, note: Any) -> Callable[[Any], Any] | None:
    """The check that a `note` in `Annotated` puts on a value of `cls`, if its package has one."""
    for entry in table.TABLE:
        if entry.records and type(note).__module__.partition(".")[0] in entry.records.notes:
            check: Callable[[Any], Any] = table.load(entry.records.module).constraint(cls, note)
            return check
    return None


def find_parametrized(origin: type, name: str) -> type | None:
    """The existing class of this name that was made by subscripting `origin`. This creates none."""
    find = getattr(_family(origin), "find_parametrized", None)
    return find(origin, name) if find else None


@functools.lru_cache(maxsize=1024)
def kind_of(cls: type, name: str, shared: bool = False) -> Kind:
    """The kind that stores a record or enum class under `name`."""
    kind: Kind = _family(cls).make_kind(cls, name)
    return kind._replace(shared=shared)
