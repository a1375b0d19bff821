"""What the encoder asks once a value has been refused: what else could take it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from treepack import _types, registry
from treepack._types.kind import REGISTERED, Kind
from treepack.errors import PackError

_REFUSALS = TypeError, ValueError, BufferError


def kinds_instead(values: list[Any]) -> Iterator[Kind | None]:
    """For each value, the kind that takes it in place of its own. Only some tensors have one."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    for value in values:
        if isinstance(value, tensor) and type(value) not in registry._by_class:
            from treepack._libraries.torch.tensors import kind_of_tensor

            yield kind_of_tensor(value)
        else:
            yield None


def error_hint(value: object, error: BaseException) -> str:
    """What to add to the cause of `error`, which is about `value`: how else it could be packed."""
    cls = type(value)
    if not isinstance(error, _REFUSALS) or getattr(error, "_is_final", False):
        return ""
    kind = None
    if not registry._is_built_in(cls):
        with contextlib.suppress(*_REFUSALS):
            kind, _ = registry._kind_of_class(cls)
    if kind and kind.flavor == REGISTERED and not isinstance(error, PackError):
        # It is a fault in the user's own hook.
        return ""
    # The refusals of records and of unknown classes name `register` themselves.
    is_of_library = kind and kind is not registry._FOREIGN and _types.flavor_of(cls) is None
    hooks = "call treepack.register, or " if is_of_library and cls not in registry._by_class else ""
    stop = "" if str(error).endswith(".") else "."
    return f"{stop} Or {hooks}pass allow_pickle=True at both ends"
