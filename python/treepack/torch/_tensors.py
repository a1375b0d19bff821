"""Tensors as array leaves: where their bytes are, and how they are rebuilt."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

_LIBRARY = 2
_HOST = -1
_REQUIRES_GRAD, _PARAMETER = 2, 4

_SHARED_WITH_NUMPY = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_NOT_IN_NUMPY = (
    *("bfloat16", "complex32", "bcomplex32", "float4_e2m1fn_x2", "float8_e8m0fnu"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
)
_DTYPES_BY_NAME = {
    name: getattr(torch, name)
    for name in _SHARED_WITH_NUMPY + _NOT_IN_NUMPY
    if hasattr(torch, name)
}
_STORED_DTYPES = {
    dtype: (np.dtype(name) if name in _SHARED_WITH_NUMPY else name, dtype.itemsize)
    for name, dtype in _DTYPES_BY_NAME.items()
}

_Parameter = torch.nn.Parameter
# Named tensors are deprecated, so a later torch may lack the method.
_has_names = getattr(torch.Tensor, "has_names", lambda tensor: False)


def describe(tensor: Any) -> tuple[Any, int, Any, tuple[int, ...], tuple[int, ...], int, int, int]:
    """(owner, address, dtype, shape, strides in bytes, device, library, flags) of a tensor."""
    flags = _REQUIRES_GRAD if tensor.requires_grad else 0
    if type(tensor) is _Parameter:
        flags |= _PARAMETER
    if tensor.__dict__ or _has_names(tensor):
        _refuse_annotations(tensor)
    if tensor.is_conj() or tensor.is_neg():
        tensor = _resolved(tensor)
    # Unusual tensors fail one of these calls, so ordinary ones pay for no test of their kind.
    try:
        dtype, itemsize = _STORED_DTYPES[tensor.dtype]
        storage = tensor.untyped_storage()
        shape, strides, extent = _geometry(tensor.shape, tensor.stride(), itemsize)
        address = tensor.data_ptr()
    except (KeyError, RuntimeError) as error:
        raise TypeError(_why_not(tensor, error)) from None

    # The owner must hold the memory even if another thread assigns to `tensor.data`.
    if tensor.is_cpu:
        owner, device = storage, _HOST
    elif tensor.is_cuda:
        owner, device = tensor.detach(), tensor.get_device()
    else:
        fix = "it has no data" if tensor.is_meta else "call .cpu() first"
        raise TypeError(f"cannot pack a tensor on the {tensor.device.type} device: {fix}")
    if extent and (not address or tensor.storage_offset() * itemsize + extent > storage.nbytes()):
        raise TypeError("cannot pack a tensor whose storage was freed, shrunk or never allocated")
    return owner, address, dtype, shape, strides, device, _LIBRARY, flags


def wrap(arrays: list[np.ndarray[Any, Any]], dtype_name: str, flags: int) -> list[Any]:
    """Tensors on the memory of writable arrays. A dtype that NumPy lacks comes as unsigned ints."""
    tensors = list(map(torch.from_numpy, arrays))
    if dtype_name not in _SHARED_WITH_NUMPY:
        dtype = dtype_named(dtype_name)
        tensors = [tensor.view(dtype) for tensor in tensors]
    return [mark(tensor, flags) for tensor in tensors] if flags else tensors


def mark(tensor: Any, flags: int) -> Any:
    """`tensor` as a `Parameter`, or requiring gradients, if its stored flags say so."""
    requires_grad = bool(flags & _REQUIRES_GRAD)
    if flags & _PARAMETER:
        return _Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def dtype_named(name: str) -> Any:
    """The torch dtype that the format calls `name`."""
    if name not in _DTYPES_BY_NAME:
        raise ValueError(f"torch {torch.__version__} has no tensors of dtype {name}")
    return _DTYPES_BY_NAME[name]


@functools.lru_cache(maxsize=4096)
def _geometry(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The shape, the strides in bytes, and how many bytes the elements span."""
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    extent = (last + 1) * itemsize if all(shape) else 0
    return tuple(shape), tuple(stride * itemsize for stride in strides), extent


def _resolved(tensor: Any) -> Any:
    """A copy with the lazy conjugation and negation applied."""
    if not tensor.is_cuda:
        return tensor.detach().resolve_conj().resolve_neg()
    # The copy runs on the current stream, and the caller may have named another one.
    torch.cuda.synchronize(tensor.device)
    resolved = tensor.detach().resolve_conj().resolve_neg()
    torch.cuda.synchronize(tensor.device)
    return resolved


def _refuse_annotations(tensor: Any) -> None:
    if _has_names(tensor):
        raise TypeError("cannot pack a tensor with named dimensions: pack tensor.rename(None)")
    # Libraries keep private notes on parameters, which are no part of their value.
    public = [name for name in tensor.__dict__ if not name.startswith("_")]
    if tensor.__dict__.get("_is_buffer"):
        # `torch.nn.Buffer` is a plain tensor, with a note for the module that it is given to.
        public = [name for name in public if name != "persistent"]
    if public:
        raise TypeError(
            f"cannot pack a tensor with the attribute {public[0]!r}: "
            "pack tensor.detach() to leave it behind"
        )


def _why_not(tensor: Any, error: Exception) -> str:
    if tensor.is_nested:
        return "cannot pack a nested tensor: pack list(tensor.unbind()) or a Ragged"
    if tensor.is_quantized:
        return "cannot pack a quantized tensor: pack tensor.int_repr() or tensor.dequantize()"
    if tensor.layout is not torch.strided:
        return (
            f"cannot pack a tensor of layout {tensor.layout}: "
            "pack tensor.to_dense(), or its indices and values"
        )
    if tensor.dtype not in _STORED_DTYPES:
        return f"cannot pack a tensor of dtype {tensor.dtype}: pack a view of it as integers"
    return f"cannot pack a tensor that has no memory of its own ({error})"
