"""The interface to a CUDA runtime. CuPy and torch each implement it, in `_libraries`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

from treepack._arrays.cuda import CudaUsageError, NamedStream
from treepack.cuda._chunks import Chunk, Scattered


class StagingBuffer(NamedTuple):
    """Host memory that serves as the source or the destination of device copies."""

    memory: memoryview
    address: int
    pinned: bool


class Allocation(NamedTuple):
    """Device memory: the library's object that owns it, and its address."""

    memory: Any
    address: int


class Event(Protocol):
    def synchronize(self) -> None: ...


class RefusedError(RuntimeError):
    """CUDA refused to pin or unpin host memory, or to copy a range that is only partly pinned."""


class Backend:
    """One library's CUDA calls. An instance is bound to a device and to a stream on that device."""

    def __init__(self, device: int, stream: NamedStream) -> None:
        self.device, self.stream = device, stream

    @staticmethod
    def count_devices() -> int:
        """The number of devices. Raises `CudaUsageError` if none can be used."""
        raise NotImplementedError

    @staticmethod
    def current_device() -> int:
        raise NotImplementedError

    @staticmethod
    def on_device(device: int) -> AbstractContextManager[object]:
        """Make `device` current for a block, without creating a context on any other device."""
        raise NotImplementedError

    # The next three methods need some device to be current. Memory that one backend has pinned
    # counts as pinned for every device and every backend.
    @staticmethod
    def pin(address: int, size: int) -> None:
        raise NotImplementedError

    @staticmethod
    def unpin(address: int) -> None:
        raise NotImplementedError

    @staticmethod
    def is_pinned(address: int) -> bool:
        raise NotImplementedError

    def _entered(self) -> AbstractContextManager[object]:
        return self.on_device(self.device)

    def _is_capturing(self) -> bool:
        raise NotImplementedError

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the device current. Each method below must be called inside this block."""
        with self._entered():
            if self._is_capturing():
                raise CudaUsageError(
                    "a CUDA graph is being captured, so no copy would run: make this call before "
                    "the capture, or after it"
                )
            yield

    def allocate(self, size: int) -> Allocation:
        """Allocate device memory for work on this stream. It is freed with the returned object."""
        raise NotImplementedError

    def copy_to_host(self, destination: int, source: int, size: int) -> None:
        raise NotImplementedError

    def copy_to_device(self, destination: int, source: int, size: int) -> None:
        raise NotImplementedError

    def record_event(self, *, sleep: bool = False) -> Event:
        """Record an event after the work queued so far. Waiting for it spins, unless `sleep`."""
        raise NotImplementedError

    def wait_for(self, other: Backend) -> None:
        """Make later work on this stream wait for the work that is now queued on `other`.

        `other` must have the same class and the same device.
        """
        raise NotImplementedError

    def table_size(self, chunk: Chunk[Scattered]) -> int:
        """How many bytes of its staging block `gather` needs for its table of addresses."""
        raise NotImplementedError

    def gather(self, chunk: Chunk[Scattered], block: StagingBuffer) -> Allocation | None:
        """Queue work that packs the chunk's regions into one new device buffer, and return that.

        Return None if that is not possible, for example because the device is out of memory.
        """
        raise NotImplementedError
