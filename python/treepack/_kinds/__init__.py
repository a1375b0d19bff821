"""Kinds of object: `kind` has the interface, and this has the tables of those that are built in."""

from __future__ import annotations

import functools
import importlib

from treepack._kinds import dataclass, enumeration, named_tuple
from treepack._kinds.kind import Kind

# The files whose `KINDS` maps exact classes to their kinds.
_FILES = ("arrays", "containers", "masked", "ragged", "times", "values")
# Each takes any class that it `recognises`, and stores it by name. The first wins.
_FAMILIES = (enumeration, named_tuple, dataclass)

BUILT_IN: dict[type, Kind] = {
    cls: kind
    for file in _FILES
    for cls, kind in importlib.import_module(f"{__name__}.{file}").KINDS.items()
}
FAMILY_NAMES: dict[int | None, str] = {family.FLAVOR: family.NAME for family in _FAMILIES}


def flavor_of(cls: type) -> int | None:
    return next((family.FLAVOR for family in _FAMILIES if family.recognises(cls)), None)


@functools.lru_cache(maxsize=1024)
def of_family(cls: type, name: str, shared: bool = False) -> Kind:
    """The kind of a class that has a flavor."""
    family = next(family for family in _FAMILIES if family.recognises(cls))
    encode, decode, native = family.hooks(cls)
    return Kind.per_object(family.FLAVOR, name, encode, decode, shared, native=native)
