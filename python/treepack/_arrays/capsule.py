"""Reads a DLPack capsule in place. CuPy 12's own import crashes on a dtype that it lacks."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from treepack.errors import PackError

# By DLPack's code: NumPy's names, less their bits, and the format's names for the rest.
_FAMILIES = {0: "int", 1: "uint", 2: "float", 5: "complex"}
_NAMES = {
    (4, 16): "bfloat16",
    (6, 8): "bool",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (13, 8): "float8_e5m2fnuz",
}
# Before the tensor in a versioned capsule: the version, a context, a deleter and flags.
_VERSIONED_HEAD = 32


class _Tensor(ctypes.Structure):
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
    # It is never consumed, so it lets go of the memory when it is dropped.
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
    """The exporter makes `stream` wait for the array."""
    # DLPack has no 0 for the legacy default stream.
    try:
        capsule = array.__dlpack__(stream=stream or 1, max_version=(1, 1))
    except TypeError:
        capsule = array.__dlpack__(stream=stream or 1)
    name = _name_of(capsule)
    start = _pointer_in(capsule, name)
    if name == b"dltensor_versioned" and ctypes.c_uint32.from_address(start).value == 1:
        start += _VERSIONED_HEAD
    elif name != b"dltensor":
        raise PackError("the array's DLPack capsule is used up, or of an unknown version")
    tensor = _Tensor.from_address(start)
    strides = tensor.strides[: tensor.rank] if tensor.strides else ()
    in_bytes = tuple(stride * tensor.bits // 8 for stride in strides) or None
    shape = tuple(tensor.shape[: tensor.rank]) if tensor.rank else ()
    return Export(capsule, tensor.data + tensor.offset, shape, in_bytes, _dtype(tensor))


def _dtype(tensor: _Tensor) -> Any:
    code, bits = tensor.code, tensor.bits
    name = f"{_FAMILIES.get(code)}{bits}"
    if tensor.lanes == 1 and (code, bits) in _NAMES:
        return _NAMES[code, bits]
    # NumPy's float128 is not DLPack's.
    if tensor.lanes == 1 and name in np.sctypeDict and bits <= (128 if code == 5 else 64):
        return np.dtype(name)
    raise PackError(f"DLPack's dtype {code}, of {tensor.lanes} x {bits} bits, is not supported")
