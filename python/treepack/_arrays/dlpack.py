"""Arrays of any other library that lends its memory. Those on a GPU are stored as CuPy's."""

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
    """Another library's device array, and the stream whose queued work it waits for, if any."""

    owner: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    producer: NamedStream | None


def recognises(value: object) -> bool:
    """It takes the instance, where `__cuda_array_interface__` may be set."""
    if isinstance(value, type):
        return False
    offers = getattr(value, "__dict__", ()), *map(vars, type(value).__mro__)
    return any("__dlpack__" in it or "__cuda_array_interface__" in it for it in offers)


def is_on_host(foreign: Any) -> bool:
    return hasattr(foreign, "__dlpack__") and foreign.__dlpack_device__()[0] in _DLPACK_HOST


def describe(foreign: Any) -> Description:
    """Of an array whose class the codec does not know."""
    if is_on_host(foreign):
        raise PackError(
            f"this {type(foreign).__qualname__} would come back as a NumPy array: pack "
            "numpy.from_dlpack(array), or call treepack.register with encode and decode hooks"
        )
    return describe_any(foreign)


def describe_any(foreign: Any) -> Description:
    try:
        return _by_dlpack(foreign) if hasattr(foreign, "__dlpack__") else _by_interface(foreign)
    except MemoryError:
        raise
    except Exception:
        # The protocols lack some dtypes, and JAX does not export an array of several devices.
        # Only a library that speaks in NumPy's dtypes can be trusted to convert exactly.
        dtype = getattr(foreign, "dtype", None)
        if not isinstance(dtype, np.dtype) or dtype.hasobject or not hasattr(foreign, "__array__"):
            raise
        [description] = numpy.LIBRARY.describe([np.asarray(foreign)])
        return description


def _by_dlpack(foreign: Any) -> Description:
    kind, device = foreign.__dlpack_device__()
    if kind in _DLPACK_HOST:
        [description] = numpy.LIBRARY.describe([np.from_dlpack(foreign)])
        return description
    if kind not in _DLPACK_CUDA:
        raise PackError(
            f"the array is on a device of DLPack type {int(kind)}, which is neither the host "
            "nor CUDA: move it to one of them"
        )
    producer = cupy.LIBRARY.current_stream(device)
    with cupy.on_device(device):
        owner, address, shape, strides, dtype = capsule.export(foreign, producer.handle)
    style = Style(cupy.LIBRARY.code, dtype, device)
    return Foreign(owner, shape, strides, producer), address, shape, strides, style


def _by_interface(foreign: Any) -> Description:
    """CuPy's own import would copy it to the current device, and block the host on its stream."""
    interface, runtime = foreign.__cuda_array_interface__, cupy.load_cupy().cuda.runtime
    if interface.get("mask") is not None:
        raise PackError("a masked device array would lose its mask: fill the masked values first")
    (address, _), shape = interface["data"], tuple(interface["shape"])
    strides = tuple(interface.get("strides") or ()) or None
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V":
        # That is all that the interface says of bfloat16, and of structures.
        own = getattr(foreign, "dtype", None)
        if isinstance(own, np.dtype) and own.itemsize == dtype.itemsize:
            dtype = own
        elif any(name for name, *_ in interface.get("descr") or ()):
            dtype = np.lib.format.descr_to_dtype(interface["descr"])
    # Memory that CUDA does not know has no device.
    device = runtime.pointerGetAttributes(address).device if address else -1
    device = device if device >= 0 else runtime.getDevice()
    handle = interface.get("stream")
    producer = None if handle is None else NamedStream(handle, device, foreign)
    style = Style(cupy.LIBRARY.code, dtype, device)
    return Foreign(foreign, shape, strides, producer), address, shape, strides, style
