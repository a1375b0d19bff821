"""What records of every kind have in common."""

from __future__ import annotations

import copyreg
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from types import BuiltinFunctionType
from typing import Any

from treepack._native import Native
from treepack._types.kind import (
    USE_HOOKS,
    Hook,
    damaged,
    describe_class,
    quote,
)
from treepack.errors import PackError, UnpackError

_PICKLING_METHODS = (
    *("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"),
    *("__getnewargs__", "__getnewargs_ex__"),
)
# The methods that these give to their records just copy the fields.
_RECORD_LIBRARIES = {"attr", "collections", "dataclasses", "msgspec", "pydantic"}


def constant(value: Any) -> Callable[[], Any]:
    return lambda: value


def disposable_attributes(cls: type) -> set[str]:
    """Attributes that are no part of an instance's value: caches, and the `[int]` of `Box[int]`."""
    return {"__orig_class__"} | {
        name
        for base in cls.__mro__
        for name, attribute in vars(base).items()
        if isinstance(attribute, functools.cached_property)
    }


def refuse_attributes(cls: type, extra: Iterable[Any]) -> None:
    if listed := ", ".join(sorted(map(repr, extra))):
        raise PackError(
            f"this {describe_class(cls)} has attributes beyond its fields, which would be lost "
            f"({listed}): make them fields, or {USE_HOOKS}"
        )


def refuse_own_pickling(cls: type) -> None:
    """Such a class says that its fields are not its state: one may be a secret, or a descriptor."""
    own = ["a reducer in copyreg"] if cls in copyreg.dispatch_table else []
    for name in _PICKLING_METHODS:
        module = getattr(getattr(cls, name, None), "__globals__", {}).get("__name__")
        if module and module.partition(".")[0] not in _RECORD_LIBRARIES:
            own.append(f"its own {name}")
    if own:
        raise PackError(
            f"{describe_class(cls)} has {own[0]}, which storing its fields would ignore: "
            f"{USE_HOOKS}"
        )


def compares_by_identity(cls: Any) -> bool:
    """A `msgspec.Struct` has an `__eq__` either way."""
    has_struct_eq = getattr(getattr(cls, "__struct_config__", None), "eq", True)
    return cls.__eq__ is object.__eq__ or not has_struct_eq


def refuse_native_bases(cls: type, expected: type) -> None:
    """A base that is written in C keeps a state of its own, which is in no field."""
    for base in cls.__mro__[:-1]:
        if base is not expected and isinstance(vars(base).get("__new__"), BuiltinFunctionType):
            raise PackError(
                f"{describe_class(cls)} is also a {describe_class(base)}, and that part "
                f"would be lost: {USE_HOOKS}"
            )


def native_record(
    cls: type, names: tuple[str, ...], encode: Hook, slots: Iterable[Any] = ()
) -> Native | None:
    """None for a class whose instances cannot be made, or run code when they are freed."""
    if inspect.isabstract(cls) or hasattr(cls, "__del__"):
        return None
    return Native.record(cls, tuple(names), tuple(slots), bool(cls.__dictoffset__), encode)


def complete(
    cls: type, state: Any, names: tuple[str, ...], defaults: Mapping[str, Callable[[], Any]]
) -> dict[str, Any]:
    """The fields in the class's order, from a frame written for another version of the class."""
    label = describe_class(cls)
    if type(state) is not dict:
        raise damaged(label)
    for name in state:
        if type(name) is not str or name not in names:
            raise UnpackError(f"the frame has a field {quote(name)} that {label} lacks: add it")
    for name in names:
        if name not in state and name not in defaults:
            raise UnpackError(f"the frame lacks the field {name!r} of {label}: give it a default")
    return {name: state[name] if name in state else defaults[name]() for name in names}
