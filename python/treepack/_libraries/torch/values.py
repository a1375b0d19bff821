"""The small torch values that configurations and checkpoints hold beside their tensors."""

from __future__ import annotations

from typing import Any

import torch

from treepack._types.kind import Kind, adapter_kind

_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def _encode_dtype(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _decode_dtype(name: str) -> Any:
    if "torch." + name not in _DTYPES:
        raise ValueError(f"torch {torch.__version__} has no dtype {name}")
    return _DTYPES["torch." + name]


def _decode_size(dims: list[int]) -> Any:
    if type(dims) is not list:
        raise TypeError(f"a torch.Size is stored as a list, not {type(dims).__name__}")
    return torch.Size(dims)


def _decode_device(name: str) -> Any:
    # Given an int, `torch.device` would look for an accelerator.
    if type(name) is not str:
        raise TypeError(f"a torch.device is stored as a str, not {type(name).__name__}")
    return torch.device(name)


KINDS: dict[type, Kind] = {
    torch.Size: adapter_kind("torch.Size", list, _decode_size),
    torch.dtype: adapter_kind("torch.dtype", _encode_dtype, _decode_dtype),
    torch.device: adapter_kind("torch.device", str, _decode_device),
}
