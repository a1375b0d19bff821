"""What staging asks of a CUDA runtime. CuPy and torch each have one, in `_libraries`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

from treepack._arrays.cuda import CudaUsageError, NamedStream
from treepack.cuda._chunks import Box, Chunk, Run


class StagingBuffer(NamedTuple):
    """Host memory that copies can be queued on."""

    memory: memoryview
    address: int
    pinned: bool


class Allocation(NamedTuple):
    """Device memory, as the runtime's library has it."""

    memory: Any
    address: int


class Event(Protocol):
    def synchronize(self) -> None: ...


class RefusedError(RuntimeError):
    """CUDA will not pin or unpin some host memory, or copy a range that is not pinned as one."""


class Backend:
    """A device, and the stream on which work for it is queued."""

    def __init__(self, device: int, stream: NamedStream) -> None:
        self.device, self.stream = device, stream

    @staticmethod
    def count_devices() -> int:
        """Raises `CudaUsageError` if none can be used."""
        raise NotImplementedError

    @staticmethod
    def current_device() -> int:
        raise NotImplementedError

    @staticmethod
    def on_device(device: int) -> AbstractContextManager[object]:
        """It touches no other device, and leaves the caller's as it was."""
        raise NotImplementedError

    # These three need a device to be current. What is pinned serves every device and runtime.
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
        """Every method below is called in here."""
        with self._entered():
            if self._is_capturing():
                raise CudaUsageError(
                    "a CUDA graph is being captured, so no copy would run: make this call before "
                    "the capture, or after it"
                )
            yield

    def allocate(self, size: int) -> Allocation:
        """Memory that work queued from now on may use, for as long as it is kept."""
        raise NotImplementedError

    def copy_to_host(self, destination: int, source: int, size: int) -> None:
        raise NotImplementedError

    def copy_to_device(self, destination: int, source: int, size: int) -> None:
        raise NotImplementedError

    def mark(self, *, sleep: bool = False) -> Event:
        """An event for the work queued so far. A thread that waits for it spins, or may `sleep`."""
        raise NotImplementedError

    def follow(self, other: Backend) -> None:
        """Hold later work until `other`, of this runtime and device, has done what it has now."""
        raise NotImplementedError

    def table_size(self, chunk: Chunk[Run | Box]) -> int:
        """How much of its block `gather` uses."""
        raise NotImplementedError

    def gather(self, chunk: Chunk[Run | Box], block: StagingBuffer) -> Allocation | None:
        """Queue work that brings the parts together on the device. None if it cannot be done."""
        raise NotImplementedError
