"""msgspec's `Struct`, stored as a dataclass is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgspec

from treepack._native import Native
from treepack._types.kind import DATACLASS, USE_HOOKS, Hook, describe_class
from treepack._types.records.fields import complete, constant
from treepack._types.records.storage import slots_of, stored_hooks
from treepack.errors import PackError

FLAVOR = DATACLASS


def recognises(cls: type) -> bool:
    return issubclass(cls, msgspec.Struct)


def field_names(cls: Any) -> tuple[str, ...]:
    return tuple(cls.__struct_fields__)


def hooks(cls: Any) -> tuple[Hook, Hook, Native | None]:
    names, slots = field_names(cls), slots_of(cls)
    # Not `structs.fields`, which would evaluate the annotations.
    defaults: dict[str, Callable[[], Any]] = {
        name: default.factory if type(default) is msgspec._core.Factory else constant(default)
        for name, default in zip(reversed(names), reversed(cls.__struct_defaults__), strict=False)
        if default is not msgspec.NODEFAULT
    }
    encode, _, native = stored_hooks(cls, names, defaults, slots.keys() - set(names))
    # In Python, only the constructor makes one, and that would run `__post_init__`.
    builder = Native.record(cls, names, tuple(map(slots.get, names)), False, encode)
    if builder is None:
        raise PackError(f"the fields of {describe_class(cls)} are not plain slots: {USE_HOOKS}")

    def decode(state: Any) -> Any:
        return builder.build(tuple(complete(cls, state, names, defaults).values()))

    return encode, decode, native
