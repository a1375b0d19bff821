"""The kernel that copies many small or strided arrays at once. The driver compiles its PTX."""

from __future__ import annotations

import functools
from importlib import resources

import numpy as np

from treepack import _native
from treepack._arrays.cuda import OUT_OF_MEMORY, DriverError, warn_once
from treepack.cuda._driver import own_stream


def load_kernel(device: int) -> _native.Kernel:
    ptx = resources.files(__package__).joinpath("gather.ptx").read_bytes()
    return _native.cuda_driver().load_kernel(device, ptx)


@functools.cache
def kernel_for(device: int) -> _native.Kernel | None:
    """None if the driver cannot load it. Raises `MemoryError` if a later try might succeed."""
    try:
        return load_kernel(device)
    except DriverError as error:
        if error.code == OUT_OF_MEMORY:
            raise MemoryError(str(error)) from error
        warn_once(
            "cannot load its gather kernel, and copies small and strided arrays more slowly "
            "without it",
            error,
        )
        return None


def check_kernel(kernel: _native.Kernel, device: int) -> None:
    """Have the kernel transpose a matrix, with no array library. Raises if the result is wrong."""
    side = 32
    matrix = np.arange(side * side, dtype=np.int32).reshape(side, side)
    size, width, result = matrix.nbytes, matrix.itemsize, np.zeros_like(matrix)
    # The device gets the matrix, the result and the table, one after another.
    memory = _native.cuda_driver().allocate(device, 3 * size)
    source, target, table = (memory.address + index * size for index in range(3))
    piece = [source, 0, size, 0, 5]
    layout = [3, width, width, 1, side, side * width, side, width]
    words = np.array(piece + layout, np.int64)
    stream, _ = own_stream(device, "uploads")
    try:
        stream.copy(source, matrix.ctypes.data, size)
        stream.copy(table, words.ctypes.data, words.nbytes)
        stream.launch(kernel, 1, table, target)
        stream.copy(result.ctypes.data, target, size)
    finally:
        stream.synchronize()
    if not np.array_equal(result, matrix.T):
        raise ValueError("the kernel gave wrong values")
