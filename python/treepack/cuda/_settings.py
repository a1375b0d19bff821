"""The public calls that control pinned memory."""

from __future__ import annotations

from treepack import _native
from treepack._options import checked_integer
from treepack.cuda import _channel_pins
from treepack.cuda._driver import start_driver
from treepack.cuda._pinned import CACHE, DEFAULT_BUDGET, pageable_block, pinned_block


def configure(*, pinned_bytes: int = DEFAULT_BUDGET) -> None:
    """Limit the pinned memory that this process keeps for staging and for pinned channels.

    The default is 256 MiB. Idle memory over the new limit is unpinned at once. Memory that is in
    use is unpinned when its copy ends.
    """
    CACHE.resize(checked_integer("pinned_bytes", pinned_bytes, 0))
    _channel_pins.unpin_where(lambda _: CACHE.is_over_budget)


def pinned_buffer(nbytes: int) -> memoryview:
    """A writable, uninitialised buffer that the device copies to and from directly.

    Pinning is slow, so keep the buffer and reuse it. It does not count against the staging budget,
    and is unpinned when its last view is freed.
    """
    size = checked_integer("nbytes", nbytes, 0)
    if not size or (driver := start_driver(None)) is None:
        return pageable_block(size).memory
    # Any device's context can pin for all of them, so prefer one that exists.
    device = driver.current_device()
    if device is None:
        device = (_native.cuda_devices_in_use() or [0])[0]
    return (pinned_block(device, size) or pageable_block(size)).memory
