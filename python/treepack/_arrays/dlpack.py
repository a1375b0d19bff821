"""Arrays of other libraries, read through DLPack or `__cuda_array_interface__`.

Those on a GPU are stored as CuPy arrays.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from treepack._arrays import capsule, numpy
from treepack._arrays.cuda import NamedStream
from treepack._arrays.library import Description, Style
from treepack._libraries.cupy import arrays as cupy
from treepack.errors import PackError

# DLPack's device types: plain and pinned host memory; plain and managed CUDA memory.
_DLPACK_HOST = 1, 3
_DLPACK_CUDA = 2, 13


class Foreign(NamedTuple):
    """Another library's GPU array. `producer` is the stream that may still be writing to it."""

    owner: Any
    producer: NamedStream | None


def recognises(value: object) -> bool:
    """Whether `value` offers either protocol, on its class or as an instance attribute."""
    if isinstance(value, type):
        return False
    namespaces = getattr(value, "__dict__", ()), *map(vars, type(value).__mro__)
    return any("__dlpack__" in names or "__cuda_array_interface__" in names for names in namespaces)


def is_on_host(foreign: Any) -> bool:
    return hasattr(foreign, "__dlpack__") and foreign.__dlpack_device__()[0] in _DLPACK_HOST


def describe(foreign: Any) -> Description:
    """Describe a GPU array of an unknown class. A host array is refused."""
    if is_on_host(foreign):
        raise PackError(
            f"this {type(foreign).__qualname__} would come back as a NumPy array: pack "
            "numpy.from_dlpack(array), or call treepack.register with encode and decode hooks"
        )
    return describe_any(foreign)


def describe_any(foreign: Any) -> Description:
    """Describe an array on the host or on a GPU."""
    try:
        return _by_dlpack(foreign) if hasattr(foreign, "__dlpack__") else _by_interface(foreign)
    except MemoryError:
        raise
    except Exception:
        # The protocols lack some dtypes, and JAX cannot export an array that spans devices. Fall
        # back on `np.asarray`, but only if the array has a NumPy dtype, so that nothing is cast.
        dtype = getattr(foreign, "dtype", None)
        if not isinstance(dtype, np.dtype) or dtype.hasobject or not hasattr(foreign, "__array__"):
            raise
        [description] = numpy.LIBRARY.describe([np.asarray(foreign)])
        return description


def _by_dlpack(foreign: Any) -> Description:
    device_type, device = foreign.__dlpack_device__()
    if device_type in _DLPACK_HOST:
        [description] = numpy.LIBRARY.describe([np.from_dlpack(foreign)])
        return description
    if device_type not in _DLPACK_CUDA:
        raise PackError(
            f"the array is on a device of DLPack type {int(device_type)}, which is neither the "
            "host nor CUDA: move it to one of them"
        )
    producer = cupy.LIBRARY.current_stream(device)
    with cupy.on_device(device):
        owner, address, shape, strides, dtype = capsule.export(foreign, producer.handle)
    style = Style(cupy.LIBRARY.code, dtype, device)
    return Foreign(owner, producer), address, shape, strides, style


def _by_interface(foreign: Any) -> Description:
    """Read `__cuda_array_interface__` directly.

    `cupy.asarray` would copy the array to the current device, and block the host on its stream.
    """
    interface, runtime = foreign.__cuda_array_interface__, cupy.load_cupy().cuda.runtime
    if interface.get("mask") is not None:
        raise PackError("a masked device array would lose its mask: fill the masked values first")
    (address, _), shape = interface["data"], tuple(interface["shape"])
    strides = tuple(interface.get("strides") or ()) or None
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V":
        # The interface reports bfloat16 and structured dtypes as raw bytes, so look further.
        declared = getattr(foreign, "dtype", None)
        if isinstance(declared, np.dtype) and declared.itemsize == dtype.itemsize:
            dtype = declared
        elif any(name for name, *_ in interface.get("descr") or ()):
            dtype = np.lib.format.descr_to_dtype(interface["descr"])
    # CUDA reports a negative device for memory that it does not manage.
    device = runtime.pointerGetAttributes(address).device if address else -1
    device = device if device >= 0 else runtime.getDevice()
    handle = interface.get("stream")
    producer = None if handle is None else NamedStream(handle, device, foreign)
    style = Style(cupy.LIBRARY.code, dtype, device)
    return Foreign(foreign, producer), address, shape, strides, style
