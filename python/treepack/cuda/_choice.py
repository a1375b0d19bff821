"""Chooses the CUDA backend for an array library, among those that the type table names."""

from __future__ import annotations

import functools
from contextlib import suppress

from treepack._arrays.cuda import CudaUsageError, NamedStream
from treepack._arrays.library import Library
from treepack._arrays.lookup import imported_libraries
from treepack._libraries.cupy.arrays import LIBRARY as CUPY
from treepack._types import table
from treepack.cuda._backend import Backend


@functools.cache
def backend_class(library: Library) -> type[Backend]:
    """The library's own backend, or CuPy's if it has none."""
    if library.cuda_backend is None:
        return backend_class(CUPY)
    cls: type[Backend] = table.load(library.cuda_backend).BACKEND
    return cls


def backend_for(library: Library, device: int, stream: NamedStream | None) -> Backend:
    """A backend that queues its work on `stream`, or by default on the library's current stream."""
    cls = backend_class(library)
    # This raises a clear error if no GPU can be used.
    cls.count_devices()
    return cls(device, stream or library.current_stream(device))


def any_backend_class() -> type[Backend]:
    """For a call that has no array to choose by: an imported library's backend, or else CuPy's."""
    for library in imported_libraries():
        if library.cuda_backend:
            with suppress(CudaUsageError):
                backend_class(library).count_devices()
                return backend_class(library)
    cls = backend_class(CUPY)
    cls.count_devices()
    return cls
