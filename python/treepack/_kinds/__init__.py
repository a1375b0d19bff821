"""Kinds of object: `kind` has the interface, and this has the tables of those that are built in."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from treepack._kinds import dataclass, enumeration, named_tuple
from treepack._kinds.kind import Kind

# The files whose `KINDS` maps exact classes to their kinds. These classes cannot be registered.
_FILES = (
    "arrays",
    "containers",
    "masked",
    "memory_views",
    "ragged",
    "times",
    "values",
    "word_vectors",
)
# Likewise, by the package of their classes, with which their stored names start. Each is imported
# when one is met, and a user's `register` wins over it.
_FILES_BY_PACKAGE = {
    "argparse": "arguments",
    "array": "typed_arrays",
    "builtins": "exceptions",
    "dateutil": "dateutil",
    "fractions": "fraction",
    "ipaddress": "addresses",
    "jax": "jax",
    "msgspec": "msgspec",
    "numpy": "numpy_objects",
    "pandas": "pandas",
    "PIL": "images",
    "polars": "polars",
    "pyarrow": "arrow",
    "pydantic": "pydantic_values",
    "pydantic_core": "pydantic_values",
    "pytz": "pytz",
    "random": "random",
    "scipy": "sparse",
    "tensordict": "tensordict",
    "torch": "torch",
    "treepack": ".channel._kinds",
}
# How the stored names of their time zones start.
ZONE_NAMES = "dateutil.", "pydantic_core.TzInfo", "pytz."
# Each takes any class that it `recognises`, and stores it by name. The first wins.
_FAMILIES = (enumeration, named_tuple, dataclass)
# More of those, by an attribute that their classes have.
_FAMILIES_BY_MARK = {
    "__attrs_attrs__": "attrs",
    "__pydantic_fields_set__": "pydantic",
    "__struct_fields__": "struct",
}


def _file(name: str) -> Any:
    return importlib.import_module(f".{name}", __name__)


BUILT_IN: dict[type, Kind] = {cls: it for file in _FILES for cls, it in _file(file).KINDS.items()}
FAMILY_NAMES: dict[int | None, str] = {family.FLAVOR: family.NAME for family in _FAMILIES}


def of_package(cls: type) -> Kind | None:
    """A file may have `kind_of` too, for classes that it cannot list."""
    package = str(cls.__module__).partition(".")[0]
    if package not in _FILES_BY_PACKAGE or package not in sys.modules:
        return None
    file = _file(_FILES_BY_PACKAGE[package])
    kind: Kind | None = file.KINDS.get(cls)
    return kind or getattr(file, "kind_of", lambda _: None)(cls)


def of_package_named(name: str) -> Kind | None:
    """A file may have `named` too, for kinds that are in no `KINDS`."""
    if (package := name.partition(".")[0]) not in _FILES_BY_PACKAGE:
        return None
    file = _file(_FILES_BY_PACKAGE[package])
    kind = next((kind for kind in file.KINDS.values() if kind.name == name), None)
    return kind or getattr(file, "named", lambda _: None)(name)


def _family(cls: type) -> Any:
    for family in _FAMILIES:
        if family.recognises(cls):
            return family
    marks = _FAMILIES_BY_MARK.items()
    marked = (_file(file) for mark, file in marks if any(mark in vars(it) for it in cls.__mro__))
    return next((family for family in marked if family.recognises(cls)), None)


def flavor_of(cls: type) -> int | None:
    return getattr(_family(cls), "FLAVOR", None)


def field_names(cls: type) -> list[str]:
    """Of a class that has the flavor of a dataclass."""
    return list(_family(cls).field_names(cls))


@functools.lru_cache(maxsize=1024)
def of_family(cls: type, name: str, shared: bool = False) -> Kind:
    """The kind of a class that has a flavor."""
    family = _family(cls)
    encode, decode, native = family.hooks(cls)
    return Kind.per_object(family.FLAVOR, name, encode, decode, shared, native=native)
