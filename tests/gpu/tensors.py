"""Lets tests that speak in NumPy's and CuPy's arrays run on torch's tensors."""

import contextlib

import cupy
import ml_dtypes  # noqa: F401 - it gives NumPy the names of its dtypes
import numpy as np
import torch

from treepack._arrays.cuda import CudaUsageError
from treepack._libraries.cupy import arrays


def use(patch, alone=True):
    """If torch is `alone`, treepack finds no CuPy. The tests themselves still use it."""

    def refuse():
        raise CudaUsageError("this test has no CuPy")

    if alone:
        patch.setattr(arrays, "load_cupy", refuse)
        patch.setattr(arrays, "_cupy", refuse)
        patch.setattr(arrays.CuPy, "may_use_cuda", lambda _: False)


def _shaped(flat, array):
    steps = [stride // array.itemsize for stride in array.strides]
    return flat.view(getattr(torch, array.dtype.name)).as_strided(array.shape, steps)


def from_numpy(array):
    array = array.copy("K")
    flat = torch.zeros(max(array.nbytes, array.itemsize), dtype=torch.uint8)
    flat.numpy()[: array.nbytes] = array.ravel("K").view(np.uint8)
    return _shaped(flat, array)


def to_device(array):
    """A tensor of torch's own allocator, on the device that is current for CuPy."""
    return from_numpy(array).to(f"cuda:{cupy.cuda.runtime.getDevice()}")


def as_array(tensor):
    """An array of NumPy or CuPy on the same memory."""
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    storage, offset = tensor.untyped_storage(), tensor.storage_offset() * dtype.itemsize
    strides = tuple(step * dtype.itemsize for step in tensor.stride())
    if tensor.is_cpu:
        flat = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
        return np.ndarray(tensor.shape, dtype, flat, offset, strides if tensor.numel() else None)
    memory = cupy.cuda.UnownedMemory(
        storage.data_ptr(), storage.nbytes(), tensor, tensor.get_device()
    )
    return cupy.ndarray(tensor.shape, dtype, cupy.cuda.MemoryPointer(memory, offset), strides)


@contextlib.contextmanager
def using(stream):
    number = cupy.cuda.runtime.getDevice()
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr, number)):
        yield stream
