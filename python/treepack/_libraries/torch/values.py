"""The small torch values that configurations and checkpoints hold beside their tensors."""

from __future__ import annotations

from typing import Any

import torch

from treepack.registry import register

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
    # Given a number, torch would look for an accelerator.
    if type(name) is not str:
        raise TypeError(f"a torch.device is stored as a str, not {type(name).__name__}")
    return torch.device(name)


register(torch.Size, name="torch.Size", encode=list, decode=_decode_size)
register(torch.dtype, name="torch.dtype", encode=_encode_dtype, decode=_decode_dtype)
register(torch.device, name="torch.device", encode=str, decode=_decode_device)
