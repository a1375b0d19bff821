"""What the encoder asks after a value has been refused: how else the value could be packed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from treepack._arrays import lookup
from treepack._types import built_in, families, packing, registry, table
from treepack._types.kind import REGISTERED, Kind
from treepack.errors import PackError

# The errors with which a kind refuses a value. `PackError` is one of them.
_REFUSALS = TypeError, ValueError, BufferError


def fallback_kinds(values: list[Any]) -> Iterator[Kind | None]:
    """For each value, a kind that can pack it although the kind of its class cannot, or None.

    Only arrays have one. A sparse tensor, for example, has the same class as a dense tensor.
    """
    for value in values:
        cls: type = type(value)
        choose = None if cls in registry.by_class else _fallback_chooser(cls)
        yield choose(value) if choose else None


@functools.lru_cache(maxsize=256)
def _fallback_chooser(cls: type) -> Callable[[Any], Kind | None] | None:
    """The `fallback_kind` function of the library whose array class is `cls`."""
    code = lookup.imported_classes().get(cls)
    for entry in table.TABLE:
        if entry.kinds and entry.arrays and entry.arrays.code == code:
            return built_in.load(entry.kinds).fallback_kind
    return None


def error_hint(value: object, error: BaseException) -> str:
    """Text to append to the message of `error`, on how else `value` could be packed."""
    cls = type(value)
    # The native module marks the errors that neither hooks nor pickle could avoid as final.
    if not isinstance(error, _REFUSALS) or getattr(error, "_is_final", False):
        return ""
    kind = None
    if not built_in.is_reserved(cls):
        with contextlib.suppress(*_REFUSALS):
            kind, _ = packing.kind_of_class(cls)
    if kind and kind.flavor == REGISTERED and not isinstance(error, PackError):
        # The error is a bug in an `encode` hook, and no refusal.
        return ""
    # Suggest `register` only where it is allowed and new to the user. The messages that refuse
    # records and unknown classes already suggest it.
    suggests_hooks = (
        kind is not None
        and kind is not packing.UNKNOWN
        and families.flavor_of(cls) is None
        and cls not in registry.by_class
    )
    hooks = "call treepack.register, or " if suggests_hooks else ""
    full_stop = "" if str(error).endswith(".") else "."
    return f"{full_stop} Or {hooks}pass allow_pickle=True at both ends"
