"""What the encoder asks once a value has been refused: whether another kind takes it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from treepack import _native, registry
from treepack._arrays import dlpack
from treepack._kinds import pickled
from treepack._kinds.kind import ARRAY, REGISTERED, Kind
from treepack.errors import PackError

_REFUSALS = TypeError, ValueError, BufferError


def kinds_instead(values: list[Any], allow_pickle: bool, at_once: bool) -> Iterator[Kind | None]:
    """For each value, the kind that takes it in place of its own."""
    torch = sys.modules.get("torch")
    if not (allow_pickle or (torch and any(isinstance(it, torch.Tensor) for it in values))):
        return
    for value in values:
        kind, cls = None, cast(type, type(value))
        if torch and isinstance(value, torch.Tensor) and cls not in registry._by_class:
            from treepack._kinds.tensors import kind_of_tensor

            kind = kind_of_tensor(value)
        is_pickled = allow_pickle and (at_once or _is_refused(value, kind))
        yield pickled.kind_of(cls) if is_pickled else kind


def _is_refused(value: Any, kind: Kind | None) -> bool:
    """Whether the value itself is, whatever it holds."""
    cls: type = type(value)
    try:
        if cls is np.ndarray and value.dtype.hasobject:
            kind = registry._kind_of_array(value)
        elif cls is np.ndarray or (isinstance(value, np.generic) and registry._is_built_in(cls)):
            return not value.dtype.hasobject and not _native.Plan(value)
        elif cls in registry._NATIVE_TYPES:
            return False
        kind = kind or registry._kind_of_class(cls)[0]
        if kind is registry._FOREIGN and not dlpack.recognises(value):
            return True
        if kind.flavor == ARRAY:
            return not _native.Plan(value)
        for hook in filter(None, (kind.split, kind.extras)):
            list(hook([value]))
    except _REFUSALS as error:
        return not _is_fault_of_hook(kind, error)
    return False


def _is_fault_of_hook(kind: Kind | None, error: BaseException) -> bool:
    """Pickling the value instead would hide a fault in the user's own code."""
    return kind is not None and kind.flavor == REGISTERED and not isinstance(error, PackError)


def ways_out(value: object, error: BaseException) -> str:
    """What to add to the cause of `error`, which is about `value`."""
    cls = type(value)
    if not isinstance(error, _REFUSALS) or "allow_pickle" in (cause := str(error)):
        return ""
    if "while it was being packed" in cause or "`reserve`" in cause:
        return ""
    is_built_in = registry._is_built_in(cls)
    if not isinstance(error, PackError) and not is_built_in:
        kind, _ = registry._kind_of_class(cls)
        if _is_fault_of_hook(kind, error):
            return ""
    hooks = "" if is_built_in or "register" in cause else "call treepack.register, or "
    return f"{'' if cause.endswith('.') else '.'} Or {hooks}pass allow_pickle=True at both ends"
