"""Describes a record class to the native module, which then reads and builds its instances.

A record is a class with named fields, such as a dataclass. It is stored as a dict of those fields.
This file also has the checks that refuse a class whose fields are not its whole state.
"""

from __future__ import annotations

import copyreg
import functools
from collections.abc import Callable, Collection, Iterable
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any, NamedTuple

from treepack._native import Native
from treepack._types.kind import USE_HOOKS, Kind, describe_class
from treepack.errors import PackError, UnpackError

# By field name, a function that returns the field's default value.
Defaults = dict[str, Callable[[], Any]]
# A function that returns a class's annotations, by field name.
Hints = Callable[[Iterable[str]], dict[str, Any]]

_PICKLING_METHODS = (
    *("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"),
    *("__getnewargs__", "__getnewargs_ex__"),
)
# These packages add pickling methods to their records, but the methods only copy the fields.
_RECORD_LIBRARIES = {"attr", "collections", "dataclasses", "msgspec", "pydantic"}


class TypedRecord(NamedTuple):
    """How `type=` builds a record class."""

    types: dict[str, Any]
    required: Collection[str]
    # Without a kind, the decoder builds a dict of the fields that the frame has.
    kind: Kind | None = None
    # Takes what the decoder built, runs the class's own checks, and returns the record.
    check: Callable[[Any], Any] | None = None
    # Pairs of another key under which a dict may hold a field, and that field's name.
    aliases: Collection[tuple[str, str]] = ()
    # A tagged class's key and value, such as ("type", "move"). It takes no other class's record.
    tag: tuple[str, str | int] | None = None

    @staticmethod
    def native(
        kind: Kind,
        names: Iterable[str],
        defaults: Defaults,
        types: dict[str, Any],
        checks: Iterable[Callable[[Any], object] | None] = (),
    ) -> TypedRecord:
        """A class that its `kind` builds. Each of `checks` is then called with the record."""
        types, calls = {name: types.get(name, Any) for name in names}, list(filter(None, checks))

        def check(record: Any) -> Any:
            for call in calls:
                call(record)
            return record

        return TypedRecord(types, types.keys() - defaults.keys(), kind, check if calls else None)

    def with_late_fields(
        self,
        cls: type,
        defaults: dict[str, Callable[[Any], Any]],
        computed: Collection[str],
        finish: Callable[[Any], object],
    ) -> TypedRecord:
        """The same class, whose `defaults` take the new instance, and whose `finish` may set the
        `computed` fields. So a frame may lack those."""

        def build(fields: dict[str, Any]) -> Any:
            record: Any = object.__new__(cls)
            for name, value in fields.items():
                object.__setattr__(record, name, value)
            for name, default in defaults.items():
                if name not in fields:
                    object.__setattr__(record, name, default(record))
            finish(record)
            for name in computed:
                if not hasattr(record, name):
                    cause = f"expected {cls.__name__}, found no value for its field {name!r}"
                    raise UnpackError(cause)
            return record

        return TypedRecord(self.types, self.types.keys() - {*defaults, *computed}, check=build)


def ignoring_record(defaults: Defaults) -> dict[str, Callable[[Any], Any]]:
    """`defaults`, as `with_late_fields` takes them."""
    return {name: functools.partial(_call_first, make) for name, make in defaults.items()}


def _call_first(make: Callable[[], Any], _: Any) -> Any:
    return make()


def native_record(
    cls: type,
    names: Iterable[str],
    defaults: Defaults,
    *,
    caches: Collection[str] = (),
    cleared: Collection[str] = (),
) -> Native:
    """The native kind of a record class whose fields have these `names`.

    `caches` are attributes that are not part of the value: they are not stored, and are unset in a
    rebuilt instance. `cleared` are like them, but are None in a rebuilt instance.
    """
    names = tuple(names)
    return Native.record(
        cls,
        describe_class(cls),
        names=names,
        defaults=defaults,
        constants=[_constant_value(defaults.get(name)) for name in names],
        slots={} if issubclass(cls, tuple) else slots_of(cls),
        ignored=frozenset({*disposable_attributes(cls), *caches, *cleared}),
        cleared=list(cleared),
    )


def constant(value: Any) -> Callable[[], Any]:
    """A default factory that always returns `value`."""
    return functools.partial(_identity, value)


def _identity(value: Any) -> Any:
    return value


def _constant_value(factory: Callable[[], Any] | None) -> Any:
    """What a default factory returns, if that is known without running the user's code."""
    is_constant = isinstance(factory, functools.partial) and factory.func is _identity
    is_empty = any(factory is container for container in (list, dict, set, tuple, frozenset))
    return factory() if factory is not None and (is_constant or is_empty) else None


def slots_of(cls: type) -> dict[str, Any]:
    """The descriptor of each of the class's `__slots__`, including inherited ones, by name."""
    return {
        name: slot
        for base in reversed(cls.__mro__)
        for name, slot in vars(base).items()
        if type(slot) is MemberDescriptorType
    }


def disposable_attributes(cls: type) -> set[str]:
    """Attributes that are not part of the value: cached properties, and a generic's arguments."""
    return {"__orig_class__"} | {
        name
        for base in cls.__mro__
        for name, attribute in vars(base).items()
        if isinstance(attribute, functools.cached_property)
    }


def compares_by_identity(cls: Any) -> bool:
    """Whether an instance is equal only to itself."""
    # A `msgspec.Struct` defines `__eq__` even with `eq=False`.
    has_struct_eq = getattr(getattr(cls, "__struct_config__", None), "eq", True)
    return cls.__eq__ is object.__eq__ or not has_struct_eq


def refuse_own_pickling(cls: type) -> None:
    """Refuse a class that customizes how it is pickled.

    Its fields are then not the state that its author wants stored. One of them may be a password,
    or a file descriptor.
    """
    overrides = ["a reducer in copyreg"] if cls in copyreg.dispatch_table else []
    for name in _PICKLING_METHODS:
        module = getattr(getattr(cls, name, None), "__globals__", {}).get("__name__")
        if module and module.partition(".")[0] not in _RECORD_LIBRARIES:
            overrides.append(f"its own {name}")
    if overrides:
        raise PackError(
            f"{describe_class(cls)} has {overrides[0]}, which storing its fields would ignore: "
            f"{USE_HOOKS}"
        )


def refuse_native_bases(cls: type, expected: type) -> None:
    """Refuse a class with a base written in C, other than `expected`. No field holds its state."""
    for base in cls.__mro__[:-1]:
        if base is not expected and isinstance(vars(base).get("__new__"), BuiltinFunctionType):
            raise PackError(
                f"{describe_class(cls)} is also a {describe_class(base)}, and that part "
                f"would be lost: {USE_HOOKS}"
            )
