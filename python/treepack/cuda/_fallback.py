"""Brings small and strided arrays to the host when they cannot be gathered on the device."""

from __future__ import annotations

import ctypes

import numpy as np
from numpy.typing import NDArray

from treepack.cuda._backend import Backend
from treepack.cuda._chunks import ADDRESS, OFFSET, SIZE, Box, Run

# At most this much of a strided array's memory is fetched at a time.
_LARGEST_EXTENT = 8 << 20


def copy_without_gather(backend: Backend, part: Run | Box, destination: int) -> None:
    """Queue a copy for each array of a run. A box is picked apart on the host, which waits."""
    if isinstance(part, Run):
        for offset, size, address in part.holes[:, [OFFSET, SIZE, ADDRESS]].tolist():
            backend.copy_to_host(destination + offset - part.offset, address, size)
    else:
        memory = memoryview((ctypes.c_char * part.size).from_address(destination))
        _fetch(backend, part.address, part.strides, np.ndarray(part.shape, np.uint8, memory))


def _fetch(
    backend: Backend, address: int, strides: tuple[int, ...], out: NDArray[np.uint8]
) -> None:
    reaches = [(length - 1) * stride for length, stride in zip(out.shape, strides, strict=True)]
    extent = 1 + sum(map(abs, reaches))
    if extent > _LARGEST_EXTENT:
        axis = int(np.argmax(np.abs(reaches)))
        low, high = np.array_split(out, 2, axis)
        _fetch(backend, address, strides, low)
        _fetch(backend, address + low.shape[axis] * strides[axis], strides, high)
        return
    behind = -sum(reach for reach in reaches if reach < 0)
    covering = np.empty(extent, np.uint8)
    backend.copy_to_host(covering.ctypes.data, address - behind, extent)
    backend.mark().synchronize()
    out[...] = np.ndarray(out.shape, np.uint8, covering, behind, strides)
