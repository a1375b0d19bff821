"""What the array libraries and the staging layer share: names for streams, and errors."""

from __future__ import annotations

import sys
import warnings
from typing import Any, NamedTuple

from treepack.errors import TreepackError

CHECKLIST = (
    "check that nvidia-smi lists one, that its CUDA version is at least the library's, that "
    "CUDA_VISIBLE_DEVICES does not hide it, and that this process was not forked after using CUDA"
)


class CudaUsageError(TreepackError):
    """CUDA cannot be used as asked. `pack` and `unpack` raise it as their own kind of error."""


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
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and type(stream) is torch.Stream and stream.device.type == "cuda":
        names = "stream_id", "device_index", "device_type"
        stream = torch.cuda.Stream(**{name: getattr(stream, name) for name in names})
    if hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif hasattr(stream, "__cuda_stream__"):
        _, handle = stream.__cuda_stream__()
    elif cupy and isinstance(stream, cupy.cuda.Stream | cupy.cuda.ExternalStream):
        handle = stream.ptr
    else:
        raise CudaUsageError(
            "stream must be a CuPy or torch CUDA stream, or have a __cuda_stream__ method, "
            f"not {type(stream).__name__}"
        )
    # CuPy's default streams stand for every device, and say so with -1.
    device = getattr(stream, "device_index", getattr(stream, "device_id", -1))
    return NamedStream(int(handle), None if device in (None, -1) else device, stream)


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
