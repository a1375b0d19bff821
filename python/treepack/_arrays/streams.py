"""Reads and checks the option `stream=`, which takes a CUDA stream of any library."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from treepack import _native
from treepack._arrays.cuda import PER_THREAD_STREAM, CudaUsageError, DriverError, NamedStream
from treepack._arrays.lookup import imported_cuda_libraries
from treepack.errors import PackError, UnpackError


def name_stream(stream: Any) -> NamedStream:
    named = _read_stream(stream)
    if named.device is None and named.handle > PER_THREAD_STREAM:
        with suppress(DriverError):
            return named._replace(device=_native.cuda_driver().device_of_stream(named.handle))
    return named


def _read_stream(stream: Any) -> NamedStream:
    if hasattr(stream, "cuda_stream"):
        return NamedStream.of(stream, stream.cuda_stream)
    for library in imported_cuda_libraries():
        if named := library.name_stream(stream):
            return named
    if hasattr(stream, "__cuda_stream__"):
        _, handle = stream.__cuda_stream__()
        return NamedStream.of(stream, handle)
    raise CudaUsageError(
        "stream must be a CuPy or torch CUDA stream, or have a __cuda_stream__ method, "
        f"not {type(stream).__name__}"
    )


def enter_stream(stream: Any, is_packing: bool) -> Callable[[], None]:
    """Make `stream` the libraries' current one, for hooks. Returns a function that undoes this."""
    libraries = [library for library in imported_cuda_libraries() if library.may_use_cuda()]
    with ExitStack() as stack:
        try:
            named = name_stream(stream) if libraries else None
        except CudaUsageError as error:
            raise (PackError if is_packing else UnpackError)(str(error)) from None
        # A default stream stands for that of any device.
        devices = [named.device] if named and named.device is not None else None
        for library in libraries:
            # A library that is imported but finds no GPU can queue no work.
            with suppress(CudaUsageError):
                for device in devices or _native.cuda_devices_in_use() or ():
                    stack.enter_context(library.using_stream(device, named))
        return stack.pop_all().close


def check_stream_serves(stream: NamedStream, devices: set[int]) -> None:
    """Raise unless work for all of `devices` can be queued on `stream`."""
    if not devices:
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
