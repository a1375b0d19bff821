"""What the array libraries and `treepack.cuda` both need: a type for streams, and errors."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

from treepack.errors import TreepackError

# The advice in an error that says no GPU can be used.
CHECKLIST = (
    "check that nvidia-smi lists one, that its CUDA version is at least the library's, that "
    "CUDA_VISIBLE_DEVICES does not hide it, and that this process was not forked after using CUDA"
)
# The handles of CUDA's default streams. The legacy one is also 0.
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
# Two of the driver's error codes.
INVALID_VALUE, OUT_OF_MEMORY = 1, 2


class CudaUsageError(TreepackError):
    """CUDA cannot be used as asked. Users see it as a `PackError` or an `UnpackError`."""


class DriverError(CudaUsageError):
    """A call of CUDA's driver failed, or the driver cannot be loaded. `code` is a `CUresult`."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


_warned: set[str] = set()


def warn_once(problem: str, error: BaseException) -> None:
    """Warn that a fast path cannot be used. The slower path gives the same result."""
    if problem not in _warned:
        _warned.add(problem)
        warnings.warn(f"treepack {problem}: {error}", RuntimeWarning, stacklevel=2)


class NamedStream(NamedTuple):
    """A CUDA stream of any library."""

    # The `cudaStream_t`, as an int.
    handle: int
    # None if the library does not say which device the stream belongs to.
    device: int | None
    # The library's own object, which keeps the stream alive.
    owner: Any

    @staticmethod
    def of(owner: Any, handle: Any) -> NamedStream:
        """Read the device from a library's stream object."""
        # CuPy's default streams stand for every device, and say so with -1.
        device = getattr(owner, "device_index", getattr(owner, "device_id", -1))
        return NamedStream(int(handle), None if device in (None, -1) else device, owner)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle
