"""Reads and checks the option `stream=`, which takes a CUDA stream of any library."""

from __future__ import annotations

from typing import Any

from treepack._arrays.cuda import CudaUsageError, NamedStream
from treepack._arrays.lookup import imported_libraries


def name_stream(stream: Any) -> NamedStream | None:
    if stream is None:
        return None
    if hasattr(stream, "cuda_stream"):
        return NamedStream.of(stream, stream.cuda_stream)
    for library in imported_libraries():
        if named := library.name_stream(stream):
            return named
    if hasattr(stream, "__cuda_stream__"):
        _, handle = stream.__cuda_stream__()
        return NamedStream.of(stream, handle)
    raise CudaUsageError(
        "stream must be a CuPy or torch CUDA stream, or have a __cuda_stream__ method, "
        f"not {type(stream).__name__}"
    )


def check_stream_serves(stream: NamedStream | None, devices: set[int]) -> None:
    """Raise unless work for all of `devices` can be queued on `stream`."""
    if stream is None or not devices:
        return
    names = " and ".join(f"cuda:{device}" for device in sorted(devices))
    if len(devices) > 1:
        raise CudaUsageError(
            f"one stream cannot serve arrays on {names}: leave stream= out, "
            "and each device's current stream is used"
        )
    if stream.device is not None and stream.device not in devices:
        raise CudaUsageError(
            f"the stream belongs to cuda:{stream.device}, but the arrays to {names}"
        )
