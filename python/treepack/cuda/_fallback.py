"""The slow ways to copy, for when the kernel or the driver cannot be used."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from treepack import _native
from treepack._arrays.library import Library

# At most this many bytes of the memory that a strided array covers are fetched at a time.
_MAX_EXTENT = 8 << 20

# Takes a host address, a device address and a size. The copy has ended when it returns.
_Copy = Callable[[int, int, int], None]


def copy_by_library(transfer: _native.Transfer, library: Library, device: int) -> None:
    """Do a whole transfer with the library's own copies, on its current stream, and wait."""

    def copy(host: int, address: int, size: int) -> None:
        library.copy_bytes(host, address, size, device, to_device=transfer.is_upload)

    for region in transfer.dense_regions():
        copy(*region)
    _download_strided(transfer, copy)


def download_strided(transfer: _native.Transfer, stream: _native.Stream) -> None:
    """Download the transfer's strided arrays without the kernel, and wait for them."""

    def copy(host: int, address: int, size: int) -> None:
        try:
            stream.copy(host, address, size)
        finally:
            stream.synchronize()

    _download_strided(transfer, copy)


def _download_strided(transfer: _native.Transfer, copy: _Copy) -> None:
    for host, address, shape, strides in transfer.strided_arrays():
        memory = (ctypes.c_char * int(np.prod(shape))).from_address(host)
        _fetch(copy, address, strides, np.ndarray(shape, np.uint8, memoryview(memory)))


def _fetch(copy: _Copy, address: int, strides: Sequence[int], out: NDArray[np.uint8]) -> None:
    """Download all the memory that the array covers, and pick its items out on the host."""
    axis_extents = [
        (length - 1) * stride for length, stride in zip(out.shape, strides, strict=True)
    ]
    extent = 1 + sum(map(abs, axis_extents))
    if extent > _MAX_EXTENT:
        axis = int(np.argmax(np.abs(axis_extents)))
        low, high = np.array_split(out, 2, axis)
        _fetch(copy, address, strides, low)
        _fetch(copy, address + low.shape[axis] * strides[axis], strides, high)
        return
    bytes_before_start = -sum(axis_extent for axis_extent in axis_extents if axis_extent < 0)
    covering = np.empty(extent, np.uint8)
    copy(covering.ctypes.data, address - bytes_before_start, extent)
    out[...] = np.ndarray(out.shape, np.uint8, covering, bytes_before_start, strides)
