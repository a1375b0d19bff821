"""The public calls that control pinned memory."""

from __future__ import annotations

import operator

from treepack.cuda import _channel_pins
from treepack.cuda._choice import any_backend_class
from treepack.cuda._pinned import CACHE, DEFAULT_BUDGET, pageable_buffer, pinned_block


def configure(*, pinned_bytes: int = DEFAULT_BUDGET) -> None:
    """Limit the pinned memory that this process keeps for staging and for pinned channels.

    The default is 256 MiB. Idle memory over the new limit is unpinned at once. Memory that is in
    use is unpinned when its copy ends.
    """
    CACHE.resize(_checked_size(pinned_bytes, "pinned_bytes"))
    _channel_pins.release_where(lambda _: CACHE.is_over_budget)


def pinned_buffer(nbytes: int) -> memoryview:
    """A writable, uninitialised buffer that the device copies to and from directly.

    Pinning is slow, so keep the buffer and reuse it. It does not count against the staging budget,
    and is unpinned when its last view is freed.
    """
    size = _checked_size(nbytes, "nbytes")
    if not size:
        return pageable_buffer(0).memory
    runtime = any_backend_class()
    with runtime.on_device(device := runtime.current_device()):
        return (pinned_block(runtime, device, size) or pageable_buffer(size)).memory


def _checked_size(size: int, name: str) -> int:
    size = operator.index(size)
    if size < 0:
        raise ValueError(f"{name} must be 0 or more, not {size}")
    return size
