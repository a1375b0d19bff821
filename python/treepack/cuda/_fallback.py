"""The slow way to download small and strided arrays, for when the device cannot gather them."""

from __future__ import annotations

import ctypes

import numpy as np
from numpy.typing import NDArray

from treepack.cuda._backend import Backend
from treepack.cuda._chunks import ADDRESS, OFFSET, SIZE, Scattered, SmallArrays

# At most this many bytes of the memory that a strided array covers are fetched at a time.
_MAX_EXTENT = 8 << 20


def copy_without_gather(backend: Backend, region: Scattered, destination: int) -> None:
    """Queue one copy for each small array, or download a strided array and wait for it."""
    if isinstance(region, SmallArrays):
        for offset, size, address in region.holes[:, [OFFSET, SIZE, ADDRESS]].tolist():
            backend.copy_to_host(destination + offset - region.offset, address, size)
    else:
        memory = memoryview((ctypes.c_char * region.size).from_address(destination))
        _fetch(backend, region.address, region.strides, np.ndarray(region.shape, np.uint8, memory))


def _fetch(
    backend: Backend, address: int, strides: tuple[int, ...], out: NDArray[np.uint8]
) -> None:
    """Download all the memory that the array covers, and pick its items out on the host."""
    axis_extents = [
        (length - 1) * stride for length, stride in zip(out.shape, strides, strict=True)
    ]
    extent = 1 + sum(map(abs, axis_extents))
    if extent > _MAX_EXTENT:
        axis = int(np.argmax(np.abs(axis_extents)))
        low, high = np.array_split(out, 2, axis)
        _fetch(backend, address, strides, low)
        _fetch(backend, address + low.shape[axis] * strides[axis], strides, high)
        return
    bytes_before_start = -sum(axis_extent for axis_extent in axis_extents if axis_extent < 0)
    covering = np.empty(extent, np.uint8)
    backend.copy_to_host(covering.ctypes.data, address - bytes_before_start, extent)
    backend.record_event().synchronize()
    out[...] = np.ndarray(out.shape, np.uint8, covering, bytes_before_start, strides)
