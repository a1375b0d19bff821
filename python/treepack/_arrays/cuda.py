"""Reaching CUDA through CuPy: loading it, naming streams, and queueing copies on them."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from treepack.errors import TreepackError

# CUDA's cudaMemcpyKind.
_TO_DEVICE, _TO_HOST = 1, 2


class CudaUsageError(TreepackError):
    """CUDA cannot be used as asked. `pack` and `unpack` raise it as their own kind of error."""


def load_cupy() -> Any:
    """The `cupy` module, if it reaches a GPU. Not cached, since a fork changes the answer."""
    try:
        import cupy
    except ImportError as error:
        raise CudaUsageError(
            f"this needs CuPy, which cannot be imported ({error}): install treepack[cuda12] or "
            "treepack[cuda13], whichever CUDA version nvidia-smi shows"
        ) from error
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise CudaUsageError(
            f"CuPy finds no usable GPU ({error}): check that nvidia-smi lists one, that its CUDA "
            "version is at least CuPy's, that CUDA_VISIBLE_DEVICES does not hide it, and that this "
            "process was not forked after using CUDA"
        ) from error
    return cupy


def has_cupy() -> bool:
    try:
        load_cupy()
    except CudaUsageError:
        return False
    return True


_warned: set[str] = set()


def warn_once(problem: str, error: BaseException) -> None:
    """Say that a faster path is closed. The result is the same without it."""
    if problem not in _warned:
        _warned.add(problem)
        warnings.warn(f"treepack {problem}: {error}", RuntimeWarning, stacklevel=2)


class NamedStream(NamedTuple):
    """A stream of any library. `owner` keeps it alive; not every library tells its `device`."""

    handle: int
    device: int | None
    owner: object

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def name_stream(stream: Any) -> NamedStream | None:
    """Read a `stream=` argument."""
    if stream is None:
        return None
    if hasattr(stream, "cuda_stream"):
        return NamedStream(stream.cuda_stream, stream.device_index, stream)
    if not hasattr(stream, "__cuda_stream__"):
        raise CudaUsageError(
            "stream must be a CuPy or torch CUDA stream, or have a __cuda_stream__ method, "
            f"not {type(stream).__name__}"
        )
    # CuPy's default streams stand for every device, and say so with -1.
    device = getattr(stream, "device_id", -1)
    return NamedStream(stream.__cuda_stream__()[1], device if device >= 0 else None, stream)


def check_stream_serves(stream: NamedStream | None, devices: set[int]) -> None:
    if stream is None or not devices:
        return
    names = " and ".join(f"cuda:{device}" for device in sorted(devices))
    if len(devices) > 1:
        raise CudaUsageError(
            f"one stream cannot serve arrays on {names}: leave stream= out, "
            "and each device's current stream is used"
        )
    if stream.device is not None and stream.device not in devices:
        raise CudaUsageError(
            f"the stream belongs to cuda:{stream.device}, but the arrays to {names}"
        )


class Lane:
    """A device and the stream on which its copies are queued; by default CuPy's current one."""

    def __init__(self, device: int, stream: NamedStream | None) -> None:
        self.cuda = load_cupy().cuda
        self.device = device
        if stream is None:
            self.stream = self.cuda.get_current_stream(device)
        else:
            self.stream = self.cuda.Stream.from_external(stream)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Every other method is called in here. Device memory allocated here is the stream's."""
        with self.cuda.Device(self.device), self.stream:
            yield

    def copy_to_host(self, destination: int, source: int, size: int) -> None:
        self.cuda.runtime.memcpyAsync(destination, source, size, _TO_HOST, self.stream.ptr)

    def copy_to_device(self, destination: int, source: int, size: int) -> None:
        self.cuda.runtime.memcpyAsync(destination, source, size, _TO_DEVICE, self.stream.ptr)

    def mark(self, *, sleep: bool = False) -> Any:
        """An event for the work queued so far. A thread that waits for it spins, or may `sleep`."""
        return self.stream.record(self.cuda.Event(block=sleep, disable_timing=True))

    def follow(self, other: Lane) -> None:
        """Hold this lane's later work until `other` has done what it has queued so far."""
        self.stream.wait_event(other.mark())
