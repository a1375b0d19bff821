"""Kinds of object: `kind` has the interface, and this has the tables of those that are built in."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from treepack._types.kind import Kind
from treepack._types.records import dataclass, enumeration, named_tuple

# The files whose `KINDS` maps exact classes to their kinds. These classes cannot be registered.
_FILES = (
    "_types.numpy.arrays",
    "_types.stdlib.containers",
    "_types.numpy.masked",
    "_types.stdlib.memory_views",
    "_types.ragged",
    "_types.stdlib.times",
    "_types.stdlib.values",
    "_libraries.spacy.stored_vectors",
)
# Likewise, by the package of their classes, with which their stored names start. Each is imported
# when one is met, and a user's `register` wins over it.
_FILES_BY_PACKAGE = {
    "argparse": "_types.stdlib.arguments",
    "array": "_types.stdlib.typed_arrays",
    "builtins": "_types.stdlib.exceptions",
    "dateutil": "_libraries.dateutil",
    "fractions": "_types.stdlib.fraction",
    "ipaddress": "_types.stdlib.addresses",
    "jax": "_libraries.jax.keys",
    "msgspec": "_libraries.msgspec.unset",
    "numpy": "_types.numpy.objects",
    "pandas": "_libraries.pandas",
    "PIL": "_libraries.pillow",
    "polars": "_libraries.polars",
    "pyarrow": "_libraries.arrow",
    "pydantic": "_libraries.pydantic.values",
    "pydantic_core": "_libraries.pydantic.values",
    "pytz": "_libraries.pytz",
    "random": "_types.stdlib.random",
    "scipy": "_libraries.scipy",
    "tensordict": "_libraries.tensordict",
    "torch": "_libraries.torch.kinds",
    "treepack": "channel._kinds",
}
# How the stored names of their time zones start.
ZONE_NAMES = "dateutil.", "pydantic_core.TzInfo", "pytz."
# Each takes any class that it `recognises`, and stores it by name. The first wins.
_FAMILIES = (enumeration, named_tuple, dataclass)
# More of those, by an attribute that their classes have.
_FAMILIES_BY_MARK = {
    "__attrs_attrs__": "_libraries.attrs",
    "__pydantic_fields_set__": "_libraries.pydantic.models",
    "__struct_fields__": "_libraries.msgspec.structs",
}


def _file(name: str) -> Any:
    return importlib.import_module(f"treepack.{name}")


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
