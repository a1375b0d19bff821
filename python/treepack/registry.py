"""Which types the codec knows, and `register`, which teaches it more."""

from __future__ import annotations

import contextlib
import datetime
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator, MappingView
from itertools import repeat
from types import ModuleType
from typing import Any, NamedTuple, TypedDict, TypeVar, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from treepack import _native, _types
from treepack._arrays import dlpack, library
from treepack._libraries.pydantic import generics
from treepack._types import ragged
from treepack._types import shared as wrappers
from treepack._types.kind import (
    ARRAY,
    CONTAINER,
    DATACLASS,
    NAMED_TUPLE,
    REGISTERED,
    VALUE,
    Kind,
    default_name,
    describe_class,
    quote,
)
from treepack._types.numpy import arrays
from treepack._types.records import fields
from treepack.errors import PackError, UnpackError

__all__ = ["register"]

_Class = TypeVar("_Class", bound=type)

# The libraries that have an adapter, `treepack.<library>`. No frame can import anything else.
_ADAPTERS = {
    "spacy": "spacy.kinds",
    "thinc": "thinc",
    "torch": "torch.values",
    "transformers": "transformers",
}
_NATIVE_TYPES = frozenset(
    {type(None), bool, int, float, str, bytes, bytearray}
    | {list, tuple, dict, set, frozenset, np.ndarray}
)

_BUILT_IN_BY_NAME: dict[tuple[int, str], Kind] = {}
for _kind in *_types.BUILT_IN.values(), *arrays.BY_DTYPE.values(), *wrappers.BOTH:
    if _BUILT_IN_BY_NAME.setdefault((_kind.flavor, _kind.name), _kind) is not _kind:
        raise ValueError(f"two built-in kinds have the name {_kind.name!r}")


class _Registration(NamedTuple):
    cls: type
    kind: Kind
    subclasses: bool
    context: bool


_by_class: dict[type, _Registration] = {}
_by_name: dict[str, _Registration] = {}
# Part of the cache's key, so that an answer worked out during a `register` is never used after it.
_revision = 0
_registering = threading.RLock()


class _Options(TypedDict, total=False):
    name: str | None
    encode: Callable[[Any], Any] | None
    decode: Callable[..., Any] | None
    subclasses: bool
    context: bool
    shared: bool


@overload
def register(cls: _Class, **options: Unpack[_Options]) -> _Class: ...
@overload
def register(cls: None = None, **options: Unpack[_Options]) -> Callable[[_Class], _Class]: ...
def register(
    cls: type | None = None,
    *,
    name: str | None = None,
    encode: Callable[[Any], Any] | None = None,
    decode: Callable[..., Any] | None = None,
    subclasses: bool = False,
    context: bool = False,
    shared: bool = False,
) -> Any:
    """Teach the codec a type, and let frames build it. Returns `cls`, so it is also a decorator.

    `encode(obj)` returns a tree and `decode(tree)` rebuilds the object; enums and records, such as
    dataclasses, need neither. Frames know the type by `name`, by default `module:qualname`.

    `subclasses=True` covers the subclasses too. `context=True` calls `decode(tree, context)` with
    the `context` given to `unpack`. `shared=True` stores each object once in a frame, and gives it
    back as one object.
    """

    def add(cls: type) -> type:
        _check_class(cls)
        stored_name = default_name(cls) if name is None else name
        if type(stored_name) is not str or not stored_name:
            raise TypeError(f"name must be a non-empty str, not {name!r}")
        kind = _choose_kind(cls, stored_name, encode, decode, context)._replace(shared=bool(shared))
        # An adapter imported later would replace the caller's hooks with its own.
        _import_adapters(cls)
        with _registering:
            _add(_Registration(cls, kind, subclasses, context))
        return cls

    return add if cls is None else add(cls)


def _kind_of_class(cls: type) -> tuple[Kind, bool]:
    """How to pack instances of a class, and whether that holds until the next `register`."""
    if kind := _types.BUILT_IN.get(cls):
        return kind, True
    kind, owner = _resolve(cls, _revision)
    if owner is not None:
        # Not cached: a class can be defined again at any time.
        registration = _by_name.get(kind.name)
        rebuilt = registration.cls if registration else _find_class(kind.name, trusted=True)
        if rebuilt is not None and rebuilt is not owner:
            raise PackError(
                f"the name {kind.name!r} stands for another class, so this {cls.__qualname__} "
                "would come back as that one. If the class was defined again, use its newest "
                "definition and register that; otherwise register it with a name of its own"
            )
    return kind, owner is None or kind.name in _by_name


def _kind_of_array(array: NDArray[Any]) -> Kind:
    """How to pack a plain `ndarray` whose items are pointers."""
    if kind := arrays.BY_DTYPE.get(array.dtype.kind):
        return kind
    raise PackError(f"arrays of dtype {array.dtype} cannot be packed: convert them with astype")


def _kind_named(
    flavor: int,
    name: str,
    trusted: bool,
    allow_pickle: bool,
    context: Any,
    purpose: tuple[bool, bool],
) -> tuple[Kind | None, bool]:
    """How to rebuild the type that a frame names, and whether that holds for any read likewise.

    With no kind, a view gives the state.
    """
    is_lazy, is_view = purpose
    if flavor in (VALUE, CONTAINER):
        if (flavor, name) == (CONTAINER, "Ragged"):
            return ragged.LAZY if is_lazy else _BUILT_IN_BY_NAME[flavor, name], False
        if kind := _BUILT_IN_BY_NAME.get((flavor, name)):
            return kind, True
        if flavor == VALUE and name.startswith("pickle:"):
            return _pickle_kind(name, allow_pickle), False
        if name.startswith("treepack."):
            return _handle_kind(flavor, name, trusted, allow_pickle, is_view), False
        return _kind_of_package(flavor, name, is_view)
    if flavor == REGISTERED and name not in _by_name:
        _import_adapter_named_by(name)
    if registration := _by_name.get(name):
        _check_flavor(name, flavor, registration.kind.flavor)
        if not registration.context:
            return registration.kind, True
        join = registration.kind.join
        return registration.kind._replace(join=lambda states: join(states, repeat(context))), False
    if flavor == REGISTERED:
        raise UnpackError(
            f"type {quote(name)} is not registered here: call treepack.register with its encode "
            "and decode hooks first"
        )
    trusted = trusted or allow_pickle
    cls = _find_class(name, trusted=trusted)
    if cls is None and allow_pickle:
        # As pickle would.
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name.partition(":")[0])
        cls = _find_class(name, trusted=True)
    if cls is None:
        fix = (
            "and no such class is at the top level of an imported module: import its module, or "
            "call treepack.register on the class"
            if trusted
            else "so it is not built: call treepack.register on the class, or pass trusted=True "
            "if you trust the frame"
        )
        raise UnpackError(f"{_family(flavor)} {quote(name)} is not registered here, {fix}")
    _check_flavor(name, flavor, _types.flavor_of(cls))
    return _types.of_family(cls, name), False


def _pickle_kind(name: str, allow_pickle: bool) -> Kind:
    if not allow_pickle:
        raise UnpackError(
            f"this {quote(name.partition(':')[2])} was pickled, and unpickling can run any code: "
            "unpack with allow_pickle=True if you trust the frame"
        )
    from treepack._types import pickled

    return pickled.KIND


def _handle_kind(
    flavor: int, name: str, trusted: bool, allow_pickle: bool, is_view: bool
) -> Kind | None:
    if is_view:
        return None
    if not (trusted or allow_pickle):
        raise UnpackError(
            f"the frame holds a {quote(name)}, which opens another process's memory: "
            "pass trusted=True if you trust the frame"
        )
    kind, _ = _kind_of_package(flavor, name, is_view)
    # Whether a handle unpickles is for its receiver to say.
    return kind and kind._replace(join=lambda states: kind.join(states, repeat(allow_pickle)))


def _kind_of_package(flavor: int, name: str, is_view: bool) -> tuple[Kind | None, bool]:
    package = name.partition(".")[0]
    # A view makes no tensors to build these from.
    has_tensors = package in ("torch", "tensordict")
    if is_view and has_tensors:
        return None, False
    try:
        kind = _types.of_package_named(name)
    except ImportError as error:
        # A time cannot be built around its zone's state.
        if is_view and not name.startswith(_types.ZONE_NAMES):
            return None, False
        raise UnpackError(
            f"the frame holds a {quote(name)}, which needs {package}: install it ({error})"
        ) from error
    if kind is None or kind.flavor != flavor:
        raise UnpackError(
            f"the frame holds the built-in type {quote(name)}, which this version does not know: "
            "upgrade treepack"
        )
    return kind, not has_tensors


def _is_built_in(cls: type) -> bool:
    is_scalar = issubclass(cls, np.generic) and cls.__module__ in ("numpy", "ml_dtypes")
    return is_scalar or cls in _NATIVE_TYPES or cls in _types.BUILT_IN


def _check_class(cls: object) -> None:
    if not isinstance(cls, type):
        raise TypeError(f"register takes a class, not {cls!r}")
    if _is_built_in(cls):
        raise ValueError(f"{describe_class(cls)} is built in, and cannot be registered")


def _choose_kind(cls: type, name: str, encode: Any, decode: Any, context: bool) -> Kind:
    if encode is not None or decode is not None:
        if not (callable(encode) and callable(decode)):
            raise TypeError("encode and decode go together, and both must be callable")
        return Kind.per_object(REGISTERED, name, encode, decode)
    if _types.flavor_of(cls) is None:
        raise TypeError(
            f"{describe_class(cls)} is not a dataclass, named tuple or enum, nor a class of attrs, "
            "msgspec or pydantic, so it needs encode and decode "
            "hooks (as a decorator, @register goes above @dataclass)"
        )
    if context:
        raise TypeError("context=True needs encode and decode hooks")
    return _types.of_family(cls, name)


def _add(registration: _Registration) -> None:
    global _revision
    cls, name = registration.cls, registration.kind.name
    holder = _by_name.get(name)
    # The same module and qualified name mean that the definition ran again: the newest one wins.
    if holder and default_name(holder.cls) != default_name(cls):
        raise ValueError(
            f"the name {name!r} is already registered for {describe_class(holder.cls)}: "
            f"give {describe_class(cls)} another"
        )
    _by_name[name] = _by_class[cls] = registration
    _revision += 1
    _native.forget_kinds()


@functools.lru_cache(maxsize=1024)
def _resolve(cls: type, revision: int) -> tuple[Kind, type | None]:
    """The kind, and the class that its name must stand for if it is a name of the user's."""
    kind, owner = _look_up(cls)
    if kind.flavor in (DATACLASS, NAMED_TUPLE):
        fields.refuse_own_pickling(cls)
    if kind.flavor in (REGISTERED, DATACLASS) and fields.compares_by_identity(cls):
        kind = kind._replace(has_identity=True)
    return kind, owner


def _look_up(cls: type) -> tuple[Kind, type | None]:
    if cls not in _by_class:
        if (code := library.loaded_classes().get(cls)) is not None:
            return Kind(ARRAY, "array", library.with_code(code).describe), None
        _import_adapters(cls)
    if registration := _by_class.get(cls):
        return registration.kind, cls
    families = [r for base in cls.__mro__ if (r := _by_class.get(base)) and r.subclasses]
    for family in families:
        if family.kind.flavor == REGISTERED:
            return family.kind, family.cls
    if kind := _types.of_package(cls):
        return kind, None
    if _types.flavor_of(cls) is not None:
        is_shared = any(family.kind.shared for family in families)
        return _types.of_family(cls, default_name(cls), is_shared), cls
    _refuse_subclass(cls)
    return _FOREIGN, None


def _refuse_subclass(cls: type) -> None:
    for base in cls.__mro__[1:]:
        if _is_built_in(base) or base in library.loaded_classes():
            plain = describe_class(base)
            raise PackError(
                f"{describe_class(cls)} is a subclass of {plain}, and would not come back as "
                f"itself: convert it to a plain {plain}, or call treepack.register with encode "
                "and decode hooks"
            )


def _describe_foreign(value: object) -> Any:
    """The last resort."""
    cls = type(value)
    if dlpack.recognises(value):
        return dlpack.describe(value)
    fix = "call treepack.register with encode and decode hooks"
    if isinstance(value, datetime.tzinfo):
        fix = f"as a tzinfo, use datetime.timezone or zoneinfo.ZoneInfo, or {fix}"
    elif cls.__module__ in ("treepack.codec._view", "treepack.packed"):
        fix = "call its .unpack() first"
    elif cls.__module__ == "treepack.channel._broadcast":
        fix = "send the Broadcast, and subscribe there"
    elif isinstance(value, Iterator | MappingView):
        fix = "convert it with list(...)"
    raise PackError(f"cannot pack an object of type {describe_class(cls)}: {fix}")


_FOREIGN = Kind(ARRAY, "array", functools.partial(map, _describe_foreign))


def _import_adapters(cls: type) -> None:
    for base in cls.__mro__:
        package = str(base.__module__).partition(".")[0]
        if package in _ADAPTERS:
            importlib.import_module(f"treepack._libraries.{_ADAPTERS[package]}")


def _import_adapter_named_by(name: str) -> None:
    package, dot, _ = name.partition(".")
    if dot and package in _ADAPTERS:
        try:
            importlib.import_module(f"treepack._libraries.{_ADAPTERS[package]}")
        except ImportError as error:
            raise UnpackError(
                f"the frame holds a {quote(name)}, which needs {package}: install it ({error})"
            ) from error


def _find_class(name: str, *, trusted: bool) -> type | None:
    """The unregistered record or enum that a default name may be built as."""
    if trusted and (cls := _find_imported(name)):
        return cls
    if "[" in name:
        origins = [_find_imported(name.partition("[")[0]) if trusted else None]
        origins += [registration.cls for registration in list(_by_name.values())]
        if cls := generics.find_parametrized(name, origins):
            return cls
    pending = [
        registration.cls
        for registration in list(_by_name.values())
        if registration.subclasses and registration.kind.flavor != REGISTERED
    ]
    # Newest first: an earlier definition of a class lingers until it is collected.
    while pending:
        cls = pending.pop()
        if default_name(cls) == name:
            return cls
        pending.extend(type.__subclasses__(cls))
    return None


def _find_imported(name: str) -> type | None:
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in qualname.split(".", 64):
        # Straight from the namespace: a lazy module's `__getattr__` would import.
        if issubclass(type(found), ModuleType):
            found = ModuleType.__getattribute__(found, "__dict__").get(step)
        elif issubclass(type(found), type):
            found = vars(found).get(step)
        else:
            return None
    is_class = issubclass(type(found), type)
    return found if is_class and _types.flavor_of(found) is not None else None


def _family(flavor: int | None) -> str:
    return _types.FAMILY_NAMES.get(flavor, "type with hooks")


def _check_flavor(name: str, stored: int, known: int | None) -> None:
    if stored != known:
        raise UnpackError(
            f"{quote(name)} was packed as one kind of class ({_family(stored)}), and is another "
            f"here ({_family(known)}): define and register it as the sender does"
        )
