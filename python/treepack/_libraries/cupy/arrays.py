"""CuPy's arrays. On the host they come back as NumPy's, so CuPy is imported only for a device."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from treepack._arrays.cuda import CHECKLIST, CudaUsageError, NamedStream
from treepack._arrays.fill import as_item
from treepack._arrays.library import Column, Description, Library, Style


class CuPy(Library):
    supports_ragged = True

    def describe(self, arrays: list[Any]) -> Iterable[Description]:
        dtype = device = None
        for array in arrays:
            memory = array.data
            if array.dtype is not dtype or memory.device_id != device:
                dtype, device = array.dtype, memory.device_id
                style = Style(self.code, dtype, device)
            # The public `flags` builds an object on each use, which would double this loop's time.
            strides = None if array._c_contiguous else array.strides
            yield array, memory.ptr, array.shape, strides, style

    def concatenate(self, arrays: list[Any]) -> Any:
        with on_device(arrays[0].device.id):
            return load_cupy().concatenate(arrays)

    def pad(self, values: Any, present: NDArray[Any], fill: Any) -> tuple[Any, Any]:
        cupy, item = load_cupy(), as_item(fill, values.dtype)
        with on_device(values.device.id):
            mask = cupy.asarray(present)
            padded = cupy.full((*present.shape, *values.shape[1:]), item[()], values.dtype)
            padded[mask] = values
        return padded, mask

    def move(self, array: Any, device: Any, non_blocking: bool) -> Any:
        if str(device) == "cpu":
            with on_device(array.device.id):
                return array.get()
        device_type, colon, ordinal = str(device).partition(":")
        if device_type != "cuda" or (colon and not ordinal.isdecimal()):
            raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", not {str(device)!r}')
        try:
            import cupy
        except ImportError as error:
            raise ImportError(
                "moving NumPy values to a GPU needs CuPy: install treepack's cuda12 or cuda13 extra"
            ) from error
        with on_device(int(ordinal) if colon else cupy.cuda.runtime.getDevice()):
            return cupy.asarray(array)

    def may_use_cuda(self) -> bool:
        return True

    def name_stream(self, stream: Any) -> NamedStream | None:
        from cupy import cuda

        is_own = isinstance(stream, cuda.Stream | cuda.ExternalStream)
        return NamedStream.of(stream, stream.ptr) if is_own else None

    def device_placement(self, dtype: Any) -> tuple[Library, Hashable] | None:
        return self, None

    def current_stream(self, device: int) -> NamedStream:
        cuda = load_cupy().cuda
        with on_device(device):
            stream = cuda.get_current_stream()
        return NamedStream(stream.ptr, device, stream)

    def device_arrays(self, memory: Any, position: int, column: Column) -> list[Any]:
        pointers = map((memory + position).__add__, column.starts)
        arguments = [column.shapes(), itertools.repeat(column.dtype), pointers]
        if list(column.axes) != sorted(column.axes):
            arguments.append(
                column.strides(shape, column.dtype.itemsize) for shape in column.shapes()
            )
        return list(map(load_cupy().ndarray, *arguments))


LIBRARY = CuPy("cupy")


def load_cupy() -> Any:
    """Import CuPy, and check that it can use a GPU. This is not cached: a forked child cannot."""
    try:
        import cupy
    except ImportError as error:
        raise CudaUsageError(
            f"this needs CuPy, which cannot be imported ({error}): install treepack[cuda12] or "
            "treepack[cuda13], whichever CUDA version nvidia-smi shows"
        ) from error
    try:
        cupy.cuda.runtime.getDeviceCount()
        # A forked child may have inherited the count, so also make a call that reaches the driver.
        cupy.cuda.runtime.getDevice()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise CudaUsageError(f"CuPy finds no usable GPU ({error}): {CHECKLIST}") from error
    return cupy


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """Make `device` current for a block, without touching any other device.

    `with cupy.cuda.Device(device)` restores the previous device with `setDevice`, which creates a
    context there, at a cost in GPU memory, even if the program never uses that device.
    """
    from cupy.cuda import driver, runtime

    before = runtime.getDevice()
    if before == device:
        yield
        return
    context = driver.ctxGetCurrent()
    try:
        driver.ctxSetCurrent(_primary_context(device))
        yield
    finally:
        driver.ctxSetCurrent(context)
        if runtime.getDevice() != before:
            # A thread with no context uses the device of its last `setDevice`, and CuPy may have
            # called that inside the block.
            runtime.setDevice(before)


@functools.cache
def _primary_context(device: int) -> int:
    from cupy.cuda import driver

    return int(on_another_thread(device, driver.ctxGetCurrent))


def on_another_thread(device: int, call: Callable[[], Any]) -> Any:
    """Run `call` on a new thread that has `device` current, and return its result.

    The calling thread could not undo a `setDevice` without creating a context on its own device.
    """
    from concurrent.futures import Future

    from cupy.cuda import Device, runtime

    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            runtime.setDevice(device)
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, name="treepack-device").start()
    except RuntimeError:
        # No thread can be started: the system is out of them, or Python is shutting down.
        with Device(device):
            run()
    return outcome.result()
