"""`TensorDict`: its entries are its content."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

from treepack._arrays.lookup import of_class
from treepack._libraries.torch.arrays import LIBRARY
from treepack._types.kind import container_kind, damaged, parts, value_kind
from treepack.errors import PackError

_NAME, _DATA = "tensordict.TensorDict", "tensordict.NonTensorData"
_STACK = "tensordict.NonTensorStack"


def _arrangement(held: Any) -> tuple[Any, ...]:
    names = list(held.names) if any(held.names) else None
    return tuple(held.batch_size), names, None if held.device is None else str(held.device)


def _checked(shape: Any, names: Any, device: Any, name: str) -> dict[str, Any]:
    if not all(type(size) is int for size in shape) or type(device) not in (str, type(None)):
        raise damaged(name)
    if names is not None and not {*map(type, names)} <= {str, type(None)}:
        raise damaged(name)
    return {"batch_size": shape, "names": names}


def _decode(content: Any, extra: Any) -> Any:
    shape, names, device, is_locked = parts(extra, _NAME, tuple, None, None, bool)
    if type(content) is not dict or not all(type(key) is str for key in content):
        raise damaged(_NAME)
    entries = {key: _entry(value) for key, value in content.items()}
    options = _checked(shape, names, device, _NAME)
    if device is not None:
        # Wherever `unpack` has put the entries.
        devices = (it.device for it in entries.values() if it.device is not None)
        options["device"] = max(devices, key=lambda it: it.type != "cpu", default="cpu")
    return TensorDict(entries, lock=is_locked, **options)


def _entry(value: Any) -> Any:
    if isinstance(value, torch.Tensor | TensorDict) or hasattr(value, "batch_size"):
        return value
    # `arrays=` has made it another library's, which a `TensorDict` cannot hold.
    cls: type = type(value)
    if (library := of_class(cls)) is None:
        raise damaged(_NAME)
    return LIBRARY.adopt(library.to_numpy(value))


def _decode_data(state: Any) -> Any:
    data, shape, names, device = parts(state, _DATA, None, tuple, None, None)
    options = _checked(shape, names, device, _DATA)
    return NonTensorData(data, device=device and "cpu", **options)


def _encode_stack(stack: Any) -> Any:
    if not stack.tensordicts:
        raise PackError("a NonTensorStack of no rows would lose its shape: pack a list")
    return list(stack.tensordicts), stack.stack_dim, stack.names[stack.stack_dim]


def _decode_stack(state: Any) -> Any:
    rows, axis, name = parts(state, _STACK, list, int, None)
    if not rows or not {*map(type, rows)} <= {NonTensorData, NonTensorStack}:
        raise damaged(_STACK)
    if not 0 <= axis <= len(rows[0].batch_size) or type(name) not in (str, type(None)):
        raise damaged(_STACK)
    return NonTensorStack(*rows, stack_dim=axis, stack_dim_name=name)


KINDS = {
    NonTensorStack: value_kind(_STACK, _encode_stack, _decode_stack, feature="library values"),
    TensorDict: container_kind(
        _NAME,
        lambda it: dict(it.items()),
        _decode,
        feature="more types",
        extra=lambda it: (*_arrangement(it), it.is_locked),
    ),
    NonTensorData: value_kind(
        _DATA, lambda it: (it.data, *_arrangement(it)), _decode_data, feature="more types"
    ),
}
