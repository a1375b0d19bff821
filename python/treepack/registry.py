"""Which types the codec knows, and `register`, which teaches it more."""

from __future__ import annotations

import datetime
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, MappingView
from types import ModuleType
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from treepack import _array_types, _classes, _standard_types
from treepack._hooks import (
    ARRAY,
    CONTAINER,
    REGISTERED,
    REPLACE,
    VALUE,
    Decoder,
    Encoder,
    describe_class,
    quote,
)
from treepack.errors import PackError, UnpackError

__all__ = ["register"]

_Class = TypeVar("_Class", bound=type)

# The libraries that have an adapter, `treepack.<library>`. No frame can import anything else.
_ADAPTERS = frozenset({"spacy", "thinc", "torch", "transformers"})
_NATIVE_TYPES = frozenset(
    {type(None), bool, int, float, str, bytes, bytearray}
    | {list, tuple, dict, set, frozenset, np.ndarray}
)

_TYPES = _standard_types.TYPES | _array_types.TYPES
_ARRAYS = {"O": _array_types.OBJECTS, "T": _array_types.STRINGS, "V": _array_types.FIELDS}
_ARRAY_ENCODERS = {kind: built_in.encoder for kind, built_in in _ARRAYS.items()}
_ENCODERS = {cls: built_in.encoder for cls, built_in in _TYPES.items()} | {
    memoryview: Encoder(REPLACE, "memoryview", memoryview.tobytes),
    np.memmap: Encoder(REPLACE, "numpy.memmap", np.asarray, shared=True),
}
_DECODERS = {
    (built_in.flavor, built_in.name): built_in.decoder
    for built_in in (*_TYPES.values(), *_ARRAYS.values())
}


class _Registration(NamedTuple):
    cls: type
    encoder: Encoder
    decoder: Decoder
    subclasses: bool
    context: bool


_by_class: dict[type, _Registration] = {}
_by_name: dict[str, _Registration] = {}
# Part of the cache's key, so that an answer worked out during a `register` is never used after it.
_revision = 0


@overload
def register(
    cls: _Class,
    *,
    name: str | None = None,
    encode: Callable[[Any], Any] | None = None,
    decode: Callable[..., Any] | None = None,
    subclasses: bool = False,
    context: bool = False,
    shared: bool = False,
) -> _Class: ...
@overload
def register(
    cls: None = None,
    *,
    name: str | None = None,
    encode: Callable[[Any], Any] | None = None,
    decode: Callable[..., Any] | None = None,
    subclasses: bool = False,
    context: bool = False,
    shared: bool = False,
) -> Callable[[_Class], _Class]: ...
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

    `encode(obj)` returns a tree and `decode(tree)` rebuilds the object; dataclasses, named tuples
    and enums need neither. Frames know the type by `name`, by default `module:qualname`.

    `subclasses=True` covers the subclasses too. `context=True` calls `decode(tree, context)` with
    the `context` given to `unpack`. `shared=True` stores each object once in a frame, and gives it
    back as one object.
    """

    def add(cls: type) -> type:
        _check_class(cls)
        stored_name = _default_name(cls) if name is None else name
        if type(stored_name) is not str or not stored_name:
            raise TypeError(f"name must be a non-empty str, not {name!r}")
        flavor, encode_hook, decode_hook = _choose_hooks(cls, encode, decode, context)
        # An adapter imported later would replace the caller's hooks with its own.
        _import_adapters(cls)
        encoder = Encoder(flavor, stored_name, encode_hook, bool(shared))
        _add(_Registration(cls, encoder, Decoder(decode_hook, bool(shared)), subclasses, context))
        return cls

    return add if cls is None else add(cls)


def encoder_for(cls: type) -> Encoder:
    """How to pack instances of a class that the core does not handle itself."""
    if encoder := _ENCODERS.get(cls):
        return encoder
    encoder, owner = _resolve(cls, _revision)
    if owner is not None:
        # Not cached: a class can be defined again at any time.
        registration = _by_name.get(encoder.name)
        rebuilt = registration.cls if registration else _find_class(encoder.name, trusted=True)
        if rebuilt is not None and rebuilt is not owner:
            raise PackError(
                f"the name {encoder.name!r} stands for another class, so this {cls.__qualname__} "
                "would come back as that one. If the class was defined again, use its newest "
                "definition and register that; otherwise register it with a name of its own"
            )
    return encoder


def encoder_for_array(array: NDArray[Any]) -> Encoder:
    """How to pack a plain `ndarray` whose items are pointers."""
    if encoder := _ARRAY_ENCODERS.get(array.dtype.kind):
        return encoder
    raise PackError(f"arrays of dtype {array.dtype} cannot be packed: convert them with astype")


def decoder_for(flavor: int, name: str, trusted: bool, context: Any, is_lazy: bool) -> Decoder:
    """How to rebuild the type that a frame names."""
    if flavor in (VALUE, CONTAINER):
        if is_lazy and (flavor, name) == (CONTAINER, "Ragged"):
            return _array_types.LAZY_RAGGED
        if decoder := _DECODERS.get((flavor, name)):
            return decoder
        raise UnpackError(
            f"the frame holds the built-in type {quote(name)}, which this version does not know: "
            "upgrade treepack"
        )
    if flavor == REGISTERED and name not in _by_name:
        _import_adapter_named_by(name)
    if registration := _by_name.get(name):
        _check_flavor(name, flavor, registration.encoder.flavor)
        if not registration.context:
            return registration.decoder
        decode = registration.decoder.decode
        return Decoder(lambda state: decode(state, context), registration.decoder.shared)
    if flavor == REGISTERED:
        raise UnpackError(
            f"type {quote(name)} is not registered here: call treepack.register with its encode "
            "and decode hooks first"
        )
    cls = _find_class(name, trusted=trusted)
    if cls is None:
        fix = (
            "and no such class is at the top level of an imported module: import its module, or "
            "call treepack.register on the class"
            if trusted
            else "so it is not built: call treepack.register on the class, or pass trusted=True "
            "if you trust the frame"
        )
        raise UnpackError(f"{_kind(flavor)} {quote(name)} is not registered here, {fix}")
    _check_flavor(name, flavor, _classes.flavor_of(cls))
    return Decoder(_classes.hooks(cls)[1])


def _is_built_in(cls: type) -> bool:
    is_scalar = issubclass(cls, np.generic) and cls.__module__ in ("numpy", "ml_dtypes")
    return is_scalar or cls in _NATIVE_TYPES or cls in _ENCODERS


def _check_class(cls: object) -> None:
    if not isinstance(cls, type):
        raise TypeError(f"register takes a class, not {cls!r}")
    if _is_built_in(cls):
        raise ValueError(f"{describe_class(cls)} is built in, and cannot be registered")


def _choose_hooks(cls: type, encode: Any, decode: Any, context: bool) -> tuple[int, Any, Any]:
    if encode is not None or decode is not None:
        if not (callable(encode) and callable(decode)):
            raise TypeError("encode and decode go together, and both must be callable")
        return REGISTERED, encode, decode
    flavor = _classes.flavor_of(cls)
    if flavor is None:
        raise TypeError(
            f"{describe_class(cls)} is not a dataclass, named tuple or enum, so it needs encode "
            "and decode hooks (as a decorator, @register goes above @dataclass)"
        )
    if context:
        raise TypeError("context=True needs encode and decode hooks")
    return flavor, *_classes.hooks(cls)


def _add(registration: _Registration) -> None:
    global _revision
    cls, name = registration.cls, registration.encoder.name
    holder = _by_name.get(name)
    # The same module and qualified name mean that the definition ran again: the newest one wins.
    if holder and _default_name(holder.cls) != _default_name(cls):
        raise ValueError(
            f"the name {name!r} is already registered for {describe_class(holder.cls)}: "
            f"give {describe_class(cls)} another"
        )
    _by_name[name] = _by_class[cls] = registration
    _revision += 1


def _default_name(cls: type) -> str:
    # A spawned process imports the main script under another name.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}:{cls.__qualname__}"


@functools.lru_cache(maxsize=1024)
def _resolve(cls: type, revision: int) -> tuple[Encoder, type | None]:
    """The encoder, and the class that its name must stand for if it is a name of the user's."""
    if cls not in _by_class:
        if encoder := _array_library_encoder(cls):
            return encoder, None
        _import_adapters(cls)
    if registration := _by_class.get(cls):
        return registration.encoder, cls
    families = [r for base in cls.__mro__ if (r := _by_class.get(base)) and r.subclasses]
    for family in families:
        if family.encoder.flavor == REGISTERED:
            return family.encoder, family.cls
    if (flavor := _classes.flavor_of(cls)) is not None:
        shared = any(family.encoder.shared for family in families)
        return Encoder(flavor, _default_name(cls), _classes.hooks(cls)[0], shared), cls
    _refuse_subclass(cls)
    return Encoder(ARRAY, "array", _describe_foreign), None


def _loaded_class(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _array_library_encoder(cls: type) -> Encoder | None:
    if cls is _loaded_class("torch", "Tensor") or cls is _loaded_class("torch.nn", "Parameter"):
        return Encoder(ARRAY, "array", importlib.import_module("treepack.torch._tensors").describe)
    if cls is _loaded_class("cupy", "ndarray"):
        describe = importlib.import_module("treepack.cuda._describe").describe_cupy
        return Encoder(ARRAY, "array", describe)
    return None


def _refuse_subclass(cls: type) -> None:
    arrays = _loaded_class("torch", "Tensor"), _loaded_class("cupy", "ndarray")
    for base in cls.__mro__[1:]:
        if _is_built_in(base) or base in arrays:
            plain = describe_class(base)
            raise PackError(
                f"{describe_class(cls)} is a subclass of {plain}, and would not come back as "
                f"itself: convert it to a plain {plain}, or call treepack.register with encode "
                "and decode hooks"
            )


def _describe_foreign(value: object) -> Any:
    """The last resort. It takes the instance, where `__cuda_array_interface__` may be set."""
    cls = type(value)
    offers = {*dir(cls), *getattr(value, "__dict__", ())} if not isinstance(value, type) else ()
    if "__dlpack__" in offers or "__cuda_array_interface__" in offers:
        return importlib.import_module("treepack.cuda._describe").describe_foreign(value)
    fix = "call treepack.register with encode and decode hooks"
    if isinstance(value, datetime.tzinfo):
        fix = f"as a tzinfo, use datetime.timezone or zoneinfo.ZoneInfo, or {fix}"
    elif cls.__module__ in ("treepack._view", "treepack.packed"):
        fix = "call its .unpack() first"
    elif isinstance(value, Iterator | MappingView):
        fix = "convert it with list(...)"
    raise PackError(f"cannot pack an object of type {describe_class(cls)}: {fix}")


def _import_adapters(cls: type) -> None:
    for base in cls.__mro__:
        library = str(base.__module__).partition(".")[0]
        if library in _ADAPTERS:
            importlib.import_module(f"treepack.{library}")


def _import_adapter_named_by(name: str) -> None:
    library, dot, _ = name.partition(".")
    if dot and library in _ADAPTERS:
        try:
            importlib.import_module(f"treepack.{library}")
        except ImportError as error:
            raise UnpackError(
                f"the frame holds a {quote(name)}, which needs {library}: install it ({error})"
            ) from error


def _find_class(name: str, *, trusted: bool) -> type | None:
    """The unregistered dataclass, named tuple or enum that a default name may be built as."""
    if trusted and (cls := _find_imported(name)):
        return cls
    pending = [
        registration.cls
        for registration in list(_by_name.values())
        if registration.subclasses and registration.encoder.flavor != REGISTERED
    ]
    # Newest first: an earlier definition of a class lingers until it is collected.
    while pending:
        cls = pending.pop()
        if _default_name(cls) == name:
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
    return found if is_class and _classes.flavor_of(found) is not None else None


def _kind(flavor: int | None) -> str:
    return _classes.KINDS.get(flavor or REGISTERED, "type with hooks")


def _check_flavor(name: str, stored: int, known: int | None) -> None:
    if stored != known:
        raise UnpackError(
            f"{quote(name)} was packed as one kind of class ({_kind(stored)}), and is another "
            f"here ({_kind(known)}): define and register it as the sender does"
        )
