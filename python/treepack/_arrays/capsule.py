"""Reads the address, shape and dtype of a GPU array from its DLPack capsule.

No library call does this job. `numpy.from_dlpack` refuses GPU memory. `cupy.from_dlpack` refuses
the float8 types in CuPy 14, and in CuPy 12 aborts the process on a dtype that it lacks, such as
bfloat16.
"""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from treepack.errors import PackError

# DLPack's type code to the NumPy dtype's name without its width.
_FAMILIES = {0: "int", 1: "uint", 2: "float", 5: "complex"}
# DLPack's type code and width to the name in a frame, for the other dtypes.
_NAMES = {
    (4, 16): "bfloat16",
    (6, 8): "bool",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (13, 8): "float8_e5m2fnuz",
}
# In a versioned capsule, a version, a context, a deleter and flags come before the tensor.
_VERSIONED_HEADER_SIZE = 32


class _Tensor(ctypes.Structure):
    """DLPack's `DLTensor` struct."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


class Export(NamedTuple):
    # Keeps the memory alive. We never mark the capsule as consumed, so its destructor releases it.
    capsule: object
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: Any


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export(array: Any, stream: int) -> Export:
    """Export `array`. Its library makes `stream` wait for any queued writes to the array."""
    # DLPack calls CUDA's legacy default stream 1, and does not allow 0.
    try:
        capsule = array.__dlpack__(stream=stream or 1, max_version=(1, 1))
    except TypeError:
        capsule = array.__dlpack__(stream=stream or 1)
    name = _name_of(capsule)
    start = _pointer_in(capsule, name)
    if name == b"dltensor_versioned" and ctypes.c_uint32.from_address(start).value == 1:
        start += _VERSIONED_HEADER_SIZE
    elif name != b"dltensor":
        raise PackError("the array's DLPack capsule is used up, or of an unknown version")
    tensor = _Tensor.from_address(start)
    strides = tensor.strides[: tensor.rank] if tensor.strides else ()
    byte_strides = tuple(stride * tensor.bits // 8 for stride in strides) or None
    shape = tuple(tensor.shape[: tensor.rank]) if tensor.rank else ()
    return Export(capsule, tensor.data + tensor.offset, shape, byte_strides, _dtype(tensor))


def _dtype(tensor: _Tensor) -> Any:
    code, bits = tensor.code, tensor.bits
    name = f"{_FAMILIES.get(code)}{bits}"
    if tensor.lanes == 1 and (code, bits) in _NAMES:
        return _NAMES[code, bits]
    # Exclude wider floats: NumPy's float128 is a long double, but DLPack's is IEEE binary128.
    if tensor.lanes == 1 and name in np.sctypeDict and bits <= (128 if code == 5 else 64):
        return np.dtype(name)
    raise PackError(f"DLPack's dtype {code}, of {tensor.lanes} x {bits} bits, is not supported")
