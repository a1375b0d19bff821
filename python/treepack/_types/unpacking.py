"""Chooses the kind that rebuilds a type which a frame names. The native decoder calls this.

The name is untrusted. It can make us import only a module of the table, unless the caller allows
pickles.
"""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

from treepack._types import built_in, families, registry
from treepack._types.class_search import find_class
from treepack._types.kind import (
    CONTAINER,
    DATACLASS,
    ENUM,
    NAMED_TUPLE,
    REGISTERED,
    VALUE,
    Kind,
    ReadOptions,
    quote,
    with_join_argument,
)
from treepack.errors import UnpackError

# A kind, and whether the decoder may cache it for every read until the next `register`. With no
# kind, a view returns the stored state.
_Answer = tuple[Kind | None, bool]

_FLAVOR_NAMES: dict[int | None, str] = {
    DATACLASS: "dataclass",
    NAMED_TUPLE: "named tuple",
    ENUM: "enum",
}


def kind_named(flavor: int, name: str, option_values: tuple[Any, ...]) -> _Answer:
    """The kind for a flavor and a name. `option_values` are the fields of `ReadOptions`."""
    options = ReadOptions._make(option_values)
    if flavor in (VALUE, CONTAINER):
        if answer := _built_in_kind(flavor, name, options):
            return answer
        raise UnpackError(
            f"the frame holds the built-in type {quote(name)}, which this version does not know: "
            "upgrade treepack"
        )
    if registration := registry.by_name.get(name):
        _check_flavor(name, flavor, registration.kind.flavor)
        if registration.takes_context:
            return with_join_argument(registration.kind, options.context), False
        return registration.kind, True
    if flavor == REGISTERED:
        if answer := _built_in_kind(flavor, name, options):
            return answer
        raise UnpackError(
            f"type {quote(name)} is not registered here: call treepack.register with its encode "
            "and decode hooks first"
        )
    cls = _unregistered_class(flavor, name, options)
    _check_flavor(name, flavor, families.flavor_of(cls))
    return families.kind_of(cls, name), False


def _built_in_kind(flavor: int, name: str, options: ReadOptions) -> _Answer | None:
    """None if no module of the table knows the name."""
    for path, entry in built_in.modules_for_name(flavor, name):
        is_never_viewed = entry.in_view == "never build"
        if is_never_viewed and options.is_view:
            return None, False
        try:
            module = built_in.load(path)
            kind = module.by_name.get((flavor, name)) or module.kind_named(name)
        except ImportError as error:
            if options.is_view and entry.in_view == "build if installed":
                return None, False
            package = name.partition(".")[0]
            raise UnpackError(
                f"the frame holds a {quote(name)}, which needs {package}: install it ({error})"
            ) from error
        if kind and kind.flavor == flavor:
            if variant := module.kind_for_read(kind, options):
                return variant, False
            # Views use the same cache, so it must not hold a kind that they may not build.
            return kind, not is_never_viewed
    return None


def _unregistered_class(flavor: int, name: str, options: ReadOptions) -> type:
    """The record or enum class of that name, if the options let the frame build it."""
    trusted = options.trusted or options.allow_pickle
    cls = find_class(name, trusted=trusted)
    if cls is None and options.allow_pickle:
        # pickle would import the class's module too.
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name.partition(":")[0])
        cls = find_class(name, trusted=True)
    if cls is None:
        fix = (
            "and no such class is at the top level of an imported module: import its module, or "
            "call treepack.register on the class"
            if trusted
            else "so it is not built: call treepack.register on the class, or pass trusted=True "
            "if you trust the frame"
        )
        raise UnpackError(f"{_flavor_name(flavor)} {quote(name)} is not registered here, {fix}")
    return cls


def _flavor_name(flavor: int | None) -> str:
    return _FLAVOR_NAMES.get(flavor, "type with hooks")


def _check_flavor(name: str, stored: int, known: int | None) -> None:
    if stored != known:
        raise UnpackError(
            f"{quote(name)} was packed as one kind of class ({_flavor_name(stored)}), and is "
            f"another here ({_flavor_name(known)}): define and register it as the sender does"
        )
