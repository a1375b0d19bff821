"""Chooses the kind that packs a class. The native encoder calls this on a cache miss."""

from __future__ import annotations

import datetime
import functools
from collections.abc import Iterator, MappingView
from typing import Any

from numpy.typing import NDArray

from treepack._arrays import lookup
from treepack._types import built_in, families, registry
from treepack._types.class_search import find_class
from treepack._types.kind import (
    ARRAY,
    DATACLASS,
    NAMED_TUPLE,
    REGISTERED,
    Kind,
    default_name,
    describe_class,
)
from treepack._types.records import fields
from treepack.errors import PackError


def kind_of_class(cls: type) -> tuple[Kind, bool]:
    """The kind that packs instances of `cls`, and whether to cache it until the next `register`."""
    kind, owner = _resolve(cls, registry.revision)
    if owner is None:
        return kind, True
    # This check is not cached, since a class can be redefined at any time.
    registration = registry.by_name.get(kind.name)
    rebuilt = registration.cls if registration else find_class(kind.name, trusted=True)
    if rebuilt is not None and rebuilt is not owner:
        raise PackError(
            f"the name {kind.name!r} stands for another class, so this {cls.__qualname__} "
            "would come back as that one. If the class was defined again, use its newest "
            "definition and register that; otherwise register it with a name of its own"
        )
    return kind, registration is not None


def kind_of_array(array: NDArray[Any]) -> Kind:
    """The kind that packs an `ndarray` whose items are pointers: to objects, or to strings."""
    from treepack._types.numpy.arrays import BY_DTYPE

    if kind := BY_DTYPE.get(array.dtype.kind):
        return kind
    raise PackError(f"arrays of dtype {array.dtype} cannot be packed: convert them with astype")


@functools.lru_cache(maxsize=1024)
def _resolve(cls: type, revision: int) -> tuple[Kind, type | None]:
    """The kind of `cls`, and its *owner*: the class that the kind's name must be unpacked as.

    There is no owner if the name is built in. `revision` is only there to be in the cache's key.
    """
    kind, owner = _look_up(cls)
    if kind.flavor in (DATACLASS, NAMED_TUPLE):
        fields.refuse_own_pickling(cls)
    if kind.flavor in (REGISTERED, DATACLASS) and fields.compares_by_identity(cls):
        kind = kind._replace(has_identity=True)
    return kind, owner


def _look_up(cls: type) -> tuple[Kind, type | None]:
    """Try each source of kinds, in order of precedence."""
    if registration := registry.by_class.get(cls):
        return registration.kind, cls
    if (code := lookup.imported_classes().get(cls)) is not None:
        library = lookup.with_code(code)
        return Kind(ARRAY, "array", library.describe, exchange=library.exchange), None
    if kind := built_in.reserved_kind(cls):
        return kind, None
    registered_bases = filter(None, map(registry.by_class.get, cls.__mro__))
    inherited = [base for base in registered_bases if base.covers_subclasses]
    for base in inherited:
        if base.kind.flavor == REGISTERED:
            return base.kind, base.cls
    if kind := built_in.default_kind(cls):
        # An adapter shares its names with `register`, so the user may have taken this one.
        is_name_taken = kind.flavor == REGISTERED and kind.name in registry.by_name
        return kind, cls if is_name_taken else None
    if families.flavor_of(cls) is not None:
        is_shared = any(base.kind.shared for base in inherited)
        return families.kind_of(cls, default_name(cls), is_shared), cls
    _refuse_subclass_of_built_in(cls)
    return UNKNOWN, None


def _refuse_subclass_of_built_in(cls: type) -> None:
    # The last base is `object`.
    for base in cls.__mro__[1:-1]:
        if built_in.is_reserved(base) or base in lookup.imported_classes():
            plain = describe_class(base)
            raise PackError(
                f"{describe_class(cls)} is a subclass of {plain}, and would not come back as "
                f"itself: convert it to a plain {plain}, or call treepack.register with encode "
                "and decode hooks"
            )


def _describe_unknown(value: object) -> Any:
    """Describe `value` if it exports an array's memory, and otherwise refuse it."""
    from treepack._arrays import dlpack

    if dlpack.recognises(value):
        return dlpack.describe(value)
    cls = type(value)
    fix = "call treepack.register with encode and decode hooks"
    # treepack's own classes that cannot be packed say what to do instead.
    own_hints = (vars(base).get("_treepack_hint") for base in cls.__mro__)
    if hint := next(filter(None, own_hints), None):
        fix = hint
    elif isinstance(value, datetime.tzinfo):
        fix = f"as a tzinfo, use datetime.timezone or zoneinfo.ZoneInfo, or {fix}"
    elif isinstance(value, Iterator | MappingView):
        fix = "convert it with list(...)"
    raise PackError(f"cannot pack an object of type {describe_class(cls)}: {fix}")


# The kind of every class that has no other. It decides for each object, since an instance can offer
# `__cuda_array_interface__` when its class does not.
UNKNOWN = Kind(ARRAY, "array", functools.partial(map, _describe_unknown))
