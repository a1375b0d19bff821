"""tensordict's `TensorDict`, a container of its entries, and its wrappers for other data."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

from treepack._arrays.lookup import of_class
from treepack._libraries.torch.arrays import LIBRARY
from treepack._types.kind import checked_tuple, container_kind, damaged, value_kind
from treepack.errors import PackError

_NAME, _DATA = "tensordict.TensorDict", "tensordict.NonTensorData"
_STACK = "tensordict.NonTensorStack"


def _metadata(collection: Any) -> tuple[Any, ...]:
    """The batch size, the names of the batch dimensions, and the device."""
    names = list(collection.names) if any(collection.names) else None
    return (
        tuple(collection.batch_size),
        names,
        None if collection.device is None else str(collection.device),
    )


def _checked_options(shape: Any, names: Any, device: Any, name: str) -> dict[str, Any]:
    """Check stored metadata, and return the constructor's arguments other than the device."""
    if not all(type(size) is int for size in shape) or type(device) not in (str, type(None)):
        raise damaged(name)
    if names is not None and not {*map(type, names)} <= {str, type(None)}:
        raise damaged(name)
    return {"batch_size": shape, "names": names}


def _decode(content: Any, extra: Any) -> Any:
    shape, names, device, is_locked = checked_tuple(extra, _NAME, tuple, None, None, bool)
    if type(content) is not dict or not all(type(key) is str for key in content):
        raise damaged(_NAME)
    entries = {key: _entry(value) for key, value in content.items()}
    options = _checked_options(shape, names, device, _NAME)
    if device is not None:
        # Use the device that `unpack` put the entries on, which may not be the stored device.
        devices = (entry.device for entry in entries.values() if entry.device is not None)
        options["device"] = max(devices, key=lambda device: device.type != "cpu", default="cpu")
    return TensorDict(entries, lock=is_locked, **options)


def _entry(value: Any) -> Any:
    if isinstance(value, torch.Tensor | TensorDict) or hasattr(value, "batch_size"):
        return value
    # The option `arrays=` converted this tensor to another library's array. A `TensorDict` holds
    # only tensors, so convert it back.
    cls: type = type(value)
    if (library := of_class(cls)) is None:
        raise damaged(_NAME)
    return LIBRARY.from_numpy(library.to_numpy(value))


def _decode_data(state: Any) -> Any:
    data, shape, names, device = checked_tuple(state, _DATA, None, tuple, None, None)
    options = _checked_options(shape, names, device, _DATA)
    return NonTensorData(data, device=device and "cpu", **options)


def _encode_stack(stack: Any) -> Any:
    if not stack.tensordicts:
        raise PackError("a NonTensorStack of no rows would lose its shape: pack a list")
    return list(stack.tensordicts), stack.stack_dim, stack.names[stack.stack_dim]


def _decode_stack(state: Any) -> Any:
    rows, axis, name = checked_tuple(state, _STACK, list, int, None)
    if not rows or not {*map(type, rows)} <= {NonTensorData, NonTensorStack}:
        raise damaged(_STACK)
    if not 0 <= axis <= len(rows[0].batch_size) or type(name) not in (str, type(None)):
        raise damaged(_STACK)
    return NonTensorStack(*rows, stack_dim=axis, stack_dim_name=name)


KINDS = {
    NonTensorStack: value_kind(_STACK, _encode_stack, _decode_stack, feature="library values"),
    TensorDict: container_kind(
        _NAME,
        lambda tensors: dict(tensors.items()),
        _decode,
        feature="more types",
        extra=lambda tensors: (*_metadata(tensors), tensors.is_locked),
    ),
    NonTensorData: value_kind(
        _DATA,
        lambda wrapper: (wrapper.data, *_metadata(wrapper)),
        _decode_data,
        feature="more types",
    ),
}
