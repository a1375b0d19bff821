"""Finds the kind of a built-in type in the modules that the table names as `kinds`.

Such a module defines `KINDS`, a dict from exact classes to their kinds. It may also define:

- `OTHER_KINDS`: a list of kinds that frames can name, but that are not in `KINDS`.
- `kind_of(cls)`: the kind of a class of its package that `KINDS` cannot list, or None.
- `kind_named(name)`: the kind of a stored name that neither collection can list, or None.
- `kind_for_read(kind, options)`: a variant of `kind` for a read with these `ReadOptions`, or None
  if the options do not matter to that kind. It raises `UnpackError` to refuse the read.
- `fallback_kind(array)`: a kind for an array that its library cannot describe as plain memory, such
  as a sparse tensor, or None.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from treepack._types import table
from treepack._types.kind import REGISTERED, Kind, ReadOptions
from treepack._types.table import Entry

# The native module packs these without a kind, as it does NumPy's numeric scalars.
_NATIVE_CLASSES = frozenset(
    {type(None), bool, int, float, str, bytes, bytearray}
    | {list, tuple, dict, set, frozenset, np.ndarray}
)


class KindModule(NamedTuple):
    """What a module of kinds defines, with defaults for the optional functions."""

    by_class: dict[type, Kind]
    # By flavor and stored name.
    by_name: dict[tuple[int, str], Kind]
    kind_of: Callable[[type], Kind | None]
    kind_named: Callable[[str], Kind | None]
    kind_for_read: Callable[[Kind, ReadOptions], Kind | None]
    fallback_kind: Callable[[Any], Kind | None]


@functools.cache
def load(path: str) -> KindModule:
    module = table.load(path)
    by_name: dict[tuple[int, str], Kind] = {}
    for kind in *module.KINDS.values(), *getattr(module, "OTHER_KINDS", ()):
        by_name.setdefault((kind.flavor, kind.name), kind)
    functions = (getattr(module, name, lambda *_: None) for name in KindModule._fields[2:])
    return KindModule(module.KINDS, by_name, *functions)


def is_reserved(cls: type) -> bool:
    """Whether `cls` is one of the built-in types that cannot be registered."""
    is_scalar = issubclass(cls, np.generic) and cls.__module__ in ("numpy", "ml_dtypes")
    return is_scalar or cls in _NATIVE_CLASSES or reserved_kind(cls) is not None


def reserved_kind(cls: type) -> Kind | None:
    """The kind of `cls`, if it is a built-in type that cannot be registered."""
    modules = (load(path) for path, entry in _modules_for(cls) if entry.is_reserved)
    return next((module.by_class[cls] for module in modules if cls in module.by_class), None)


def default_kind(cls: type) -> Kind | None:
    """The kind of `cls`, if it is a built-in type that the user may register differently."""
    adapters = [path for base in cls.__mro__ for path, row in _modules_for(base) if row.is_adapter]
    others = [path for path, entry in _modules_for(cls) if not entry.is_reserved]
    for module in map(load, dict.fromkeys(adapters + others)):
        if kind := module.by_class.get(cls) or module.kind_of(cls):
            return kind
    return None


def _modules_for(cls: type) -> Iterator[tuple[str, Entry]]:
    """The modules of kinds for the package that defines `cls`, each with its entry."""
    module = str(cls.__module__)
    # A class can claim any `__module__`, and that must not make us import an optional library.
    is_imported = module.partition(".")[0] in sys.modules
    for entry in table.TABLE:
        is_in_package = any(f"{module}.".startswith(f"{name}.") for name in entry.packages)
        if entry.kinds and is_in_package and (is_imported or entry.is_reserved):
            yield entry.kinds, entry


def modules_for_name(flavor: int, name: str) -> Sequence[tuple[str, Entry]]:
    """The modules of kinds that may know a stored name, each with its entry."""
    index = _name_index(flavor == REGISTERED)
    return (
        index.get(name)
        or index.get(name[: name.find(".") + 1])
        or index.get(name[: name.find(":") + 1], ())
    )


@functools.cache
def _name_index(of_adapters: bool) -> dict[str, list[tuple[str, Entry]]]:
    """The modules of kinds, by each stored name or prefix that the table gives for them."""
    index: dict[str, list[tuple[str, Entry]]] = {}
    for entry in table.TABLE:
        if entry.kinds and entry.is_adapter == of_adapters:
            prefixes = [f"{package}." for package in entry.packages]
            for name in prefixes if entry.names is None else entry.names:
                index.setdefault(name, []).append((entry.kinds, entry))
    return index


@atexit.register
def _load_before_shutdown() -> None:
    """Load the kinds of the common types that the program could have instances of.

    A `__del__` method may still save a tree after this, when Python can no longer import.
    """
    for entry in table.TABLE:
        if entry.package in sys.modules:
            # A failure here matters only to such a method, which then gets an error of its own.
            with contextlib.suppress(Exception):
                if entry.kinds and entry.is_reserved:
                    table.load(entry.kinds)
                if entry.records and entry.package in sys.stdlib_module_names:
                    table.load(entry.records.module)
