"""Starting CUDA's driver, and the streams that treepack keeps on each device."""

from __future__ import annotations

import functools
from contextlib import suppress
from typing import Literal

from treepack import _native
from treepack._arrays.cuda import CudaUsageError, DriverError, NamedStream, warn_once
from treepack._arrays.library import Library
from treepack._arrays.lookup import imported_cuda_libraries
from treepack._libraries.cupy.arrays import LIBRARY as CUPY


def start_driver(library: Library | None) -> _native.Driver | None:
    """The driver, or None if only `library` can reach the GPU. Raises if neither can."""
    try:
        return _native.cuda_driver()
    except DriverError as error:
        (library or any_library()).count_devices()
        warn_once("cannot start CUDA's driver, and copies one array at a time without it", error)
        return None


def any_library() -> Library:
    """For a call that has no array to choose by: an imported library with a GPU, or else CuPy."""
    for library in imported_cuda_libraries():
        with suppress(CudaUsageError):
            library.count_devices()
            return library
    return CUPY


def open_stream(
    driver: _native.Driver, library: Library, device: int, named: NamedStream | None
) -> _native.Stream:
    """The stream that a call's work is ordered on: `named`, or the library's current one."""
    stream = driver.stream(device, named.handle if named else library.stream_handle(device))
    if stream.is_capturing():
        raise CudaUsageError(
            "a CUDA graph is being captured, so no copy would run: make this call before "
            "the capture, or after it"
        )
    return stream


@functools.cache
def own_stream(
    device: int, purpose: Literal["uploads", "tasks"]
) -> tuple[_native.Stream, NamedStream]:
    """A stream that lasts as long as the process, for the driver and for the array libraries."""
    stream = _native.cuda_driver().create_stream(device)
    return stream, NamedStream(stream.handle, device, None)
