"""The CUDA backend that uses CuPy 12.3 or later."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from treepack._libraries.cupy import _gather
from treepack._libraries.cupy.arrays import load_cupy, on_device
from treepack.cuda._backend import Allocation, Backend, Event, RefusedError, StagingBuffer
from treepack.cuda._chunks import Chunk, Scattered

# cudaMemcpyDefault and cudaHostRegisterPortable. CUDA is left to infer a copy's direction, because
# a "device" array can lie in mapped host memory.
_INFERRED_DIRECTION, _PORTABLE = 4, 1
# cudaErrorInvalidValue and cudaErrorStreamCaptureImplicit.
_INVALID_VALUE, _WOULD_JOIN_A_CAPTURE = 1, 906


def _runtime() -> Any:
    from cupy.cuda import runtime

    return runtime


@contextmanager
def _as_refused_error() -> Iterator[None]:
    try:
        yield
    except _runtime().CUDARuntimeError as error:
        raise RefusedError(str(error)) from error


class CuPyBackend(Backend):
    @staticmethod
    def count_devices() -> int:
        return int(load_cupy().cuda.runtime.getDeviceCount())

    @staticmethod
    def current_device() -> int:
        return int(_runtime().getDevice())

    @staticmethod
    def on_device(device: int) -> AbstractContextManager[object]:
        return on_device(device)

    @staticmethod
    def pin(address: int, size: int) -> None:
        with _as_refused_error():
            _runtime().hostRegister(address, size, _PORTABLE)

    @staticmethod
    def unpin(address: int) -> None:
        with _as_refused_error():
            _runtime().hostUnregister(address)

    @staticmethod
    def is_pinned(address: int) -> bool:
        runtime = _runtime()
        return bool(runtime.pointerGetAttributes(address).type == runtime.memoryTypeHost)

    @functools.cached_property
    def _cupy(self) -> Any:
        return load_cupy()

    @functools.cached_property
    def _own_stream(self) -> Any:
        cuda = self._cupy.cuda
        if isinstance(self.stream.owner, cuda.Stream):
            return self.stream.owner
        if hasattr(cuda.Stream, "from_external"):
            return cuda.Stream.from_external(self.stream)
        return cuda.ExternalStream(self.stream.handle)

    def _is_capturing(self) -> bool:
        runtime = self._cupy.cuda.runtime
        try:
            return bool(runtime.streamIsCapturing(self.stream.handle))
        except runtime.CUDARuntimeError as error:
            if error.status != _WOULD_JOIN_A_CAPTURE:
                raise
            return True

    def allocate(self, size: int) -> Allocation:
        cuda = self._cupy.cuda
        # Do not use `with stream`. On exit it restores the stream of the enclosing `with`, which
        # would undo a `stream.use()` that the caller has made since.
        before = cuda.get_current_stream()
        try:
            self._own_stream.use()
            memory = cuda.alloc(size)
        finally:
            before.use()
        pool = getattr(cuda.get_allocator(), "__self__", None)
        if pool is not self._cupy.get_default_memory_pool():
            # With a custom allocator, such as thinc's, another stream may still use this memory.
            cuda.runtime.deviceSynchronize()
        return Allocation(memory, memory.ptr)

    def copy_to_host(self, destination: int, source: int, size: int) -> None:
        runtime = self._cupy.cuda.runtime
        try:
            runtime.memcpyAsync(destination, source, size, _INFERRED_DIRECTION, self.stream.handle)
        except runtime.CUDARuntimeError as error:
            if error.status == _INVALID_VALUE:
                raise RefusedError(str(error)) from error
            raise

    copy_to_device = copy_to_host

    def record_event(self, *, sleep: bool = False) -> Event:
        event: Event = self._own_stream.record(self._cupy.cuda.Event(sleep, disable_timing=True))
        return event

    def wait_for(self, other: Backend) -> None:
        self._own_stream.wait_event(other.record_event())

    def table_size(self, chunk: Chunk[Scattered]) -> int:
        return _gather.Table(chunk).size

    def gather(self, chunk: Chunk[Scattered], block: StagingBuffer) -> Allocation | None:
        kernel = _gather.kernel_for(self.device)
        if kernel is None:
            return None
        table, table_offset = _gather.Table(chunk), chunk.size + -chunk.size % 8
        try:
            scratch = self.allocate(table_offset + table.size)
        except MemoryError:
            # A full device is a common reason to download arrays, so this must not be an error.
            return None
        table.write(block)
        self.copy_to_device(scratch.address + table_offset, block.address, table.size)
        arguments = np.uint64(scratch.address + table_offset), np.uint64(scratch.address)
        kernel((table.pieces,), (_gather.THREADS,), arguments, stream=self._own_stream)
        return scratch


BACKEND = CuPyBackend
