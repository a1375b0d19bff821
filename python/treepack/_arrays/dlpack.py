"""Arrays of any other library that lends its memory. They come back as NumPy's or CuPy's."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from treepack._arrays import cupy, numpy
from treepack._arrays.cuda import Lane, NamedStream, load_cupy
from treepack._arrays.library import Description
from treepack.errors import PackError

# DLPack's device types: plain and pinned host memory; plain and managed CUDA memory.
_DLPACK_HOST = 1, 3
_DLPACK_CUDA = 2, 13


class Foreign(NamedTuple):
    """Another library's array, and the lane whose queued work it has to wait for, if any."""

    array: Any
    producer: Lane | None


def recognises(value: object) -> bool:
    """It takes the instance, where `__cuda_array_interface__` may be set."""
    offers = () if isinstance(value, type) else {*dir(type(value)), *getattr(value, "__dict__", ())}
    return "__dlpack__" in offers or "__cuda_array_interface__" in offers


def describe(foreign: Any) -> Description:
    try:
        array, producer = _borrow(foreign)
    except MemoryError:
        raise
    except Exception:
        # The protocols lack some dtypes, and JAX does not export an array of several devices.
        # Only a library that speaks in NumPy's dtypes can be trusted to convert exactly.
        dtype = getattr(foreign, "dtype", None)
        if not isinstance(dtype, np.dtype) or dtype.hasobject or not hasattr(foreign, "__array__"):
            raise
        array, producer = np.asarray(foreign), None
    if isinstance(array, np.ndarray):
        return next(iter(numpy.LIBRARY.describe([array])))
    return Foreign(array, producer), *next(iter(cupy.LIBRARY.describe([array])))[1:]


def _borrow(foreign: Any) -> tuple[Any, Lane | None]:
    if not hasattr(foreign, "__dlpack__"):
        return _borrow_by_interface(foreign)
    kind, _ = foreign.__dlpack_device__()
    if kind in _DLPACK_HOST:
        return np.from_dlpack(foreign), None
    if kind not in _DLPACK_CUDA:
        raise PackError(
            f"the array is on a device of DLPack type {int(kind)}, which is neither the host "
            "nor CUDA: move it to one of them"
        )
    # The exporter makes CuPy's current stream wait for the array.
    array = load_cupy().from_dlpack(foreign)
    return array, Lane(array.data.device_id, None)


def _borrow_by_interface(foreign: Any) -> tuple[Any, Lane | None]:
    interface = foreign.__cuda_array_interface__
    # Shown the stream, CuPy would block the host on it.
    unordered = SimpleNamespace(__cuda_array_interface__=interface | {"stream": None}, of=foreign)
    array = load_cupy().asarray(unordered)
    handle = interface.get("stream")
    if handle is None:
        return array, None
    device = array.data.device_id
    return array, Lane(device, NamedStream(handle, device, foreign))
