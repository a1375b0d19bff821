"""What staging needs from torch: its streams, its memory, and its copies when CuPy is absent."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

from treepack.cuda._chunks import Span
from treepack.cuda._runtime import CudaUsageError, NamedStream

# Handles of CUDA's legacy default stream.
_DEFAULT_STREAM = 0, 1


def load_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise CudaUsageError(
            f"the frame holds tensors, but torch cannot be imported ({error}): "
            "install treepack[torch]"
        ) from error
    return torch


def current_stream(device: int) -> NamedStream:
    stream = load_torch().cuda.current_stream(device)
    return NamedStream(stream.cuda_stream, device, stream)


def using(stream: NamedStream, device: int) -> Any:
    """A context in which torch works and allocates on `stream`."""
    cuda = load_torch().cuda
    if isinstance(stream.owner, cuda.Stream):
        return cuda.stream(stream.owner)
    if stream.handle in _DEFAULT_STREAM:
        return cuda.stream(cuda.default_stream(device))
    return cuda.stream(cuda.ExternalStream(stream.handle, device))


def download_tensor(tensor: Any, dense: bool, destination: int, size: int) -> None:
    """Copy a tensor's stored bytes to the host, and wait."""
    if not dense:
        tensor = tensor.contiguous()
    flat = tensor.detach().as_strided((tensor.numel(),), (1,))
    _host_bytes(destination, size).copy_(flat.view(load_torch().uint8))


def upload_spans(spans: Iterable[Span], arena: Any) -> None:
    """Copy host bytes into a tensor of bytes, and wait."""
    for offset, size, address in spans:
        arena[offset : offset + size].copy_(_host_bytes(address, size))


def _host_bytes(address: int, size: int) -> Any:
    # By address, because torch warns about a read-only buffer even if it is only read.
    torch = load_torch()
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


def tensor_views(
    items: Any, position: int, starts: Sequence[int], shapes: Sequence[Sequence[int]], fortran: bool
) -> list[Any]:
    """Tensors on the storage of `items`; `position` and `starts` count bytes."""
    width = items.element_size()
    # `.data` has a version counter of its own: changing one tensor does not upset the autograd
    # graph of another.
    return [
        items.as_strided(shape, _strides(shape, fortran), (position + start) // width).data
        for start, shape in zip(starts, shapes, strict=True)
    ]


def _strides(shape: Sequence[int], fortran: bool) -> list[int]:
    strides, step = [], 1
    for length in shape if fortran else reversed(shape):
        strides.append(step)
        step *= length or 1
    return strides if fortran else strides[::-1]
