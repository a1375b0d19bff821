"""Pinned host memory: the bounded cache that staging draws on, and buffers for callers."""

from __future__ import annotations

import operator
import threading
from typing import Any, NamedTuple

import numpy as np

from treepack._arrays.cuda import load_cupy, warn_once

DEFAULT_BUDGET = 256 << 20
# Blocks come in powers of two, so that trees of similar size share them.
SMALLEST_BLOCK = 64 << 10
LARGEST_CHUNK = 32 << 20


class StagingBuffer(NamedTuple):
    """Host memory that copies can be queued on."""

    memory: memoryview
    address: int
    pinned: bool


def address_of(buffer: Any) -> int:
    address: int = np.frombuffer(buffer, np.uint8).__array_interface__["data"][0]
    return address


def pageable_buffer(size: int) -> StagingBuffer:
    memory = np.empty(size, np.uint8).data
    return StagingBuffer(memory, address_of(memory), pinned=False)


def _pinned_block(size: int) -> StagingBuffer | None:
    # CuPy's own pinned pool is unbounded, and would round a frame of 257 MiB up to 512.
    cuda = load_cupy().cuda
    try:
        memory = cuda.PinnedMemory(size, cuda.runtime.hostAllocPortable)
    except cuda.runtime.CUDARuntimeError as error:
        warn_once("cannot pin host memory, and copies more slowly without it", error)
        return None
    return StagingBuffer(
        memoryview(cuda.PinnedMemoryPointer(memory, 0)).cast("B"), memory.ptr, pinned=True
    )


def is_pinned(address: int, size: int) -> bool:
    """Whether the device can reach these host bytes itself, whoever pinned them."""
    runtime = load_cupy().cuda.runtime
    return all(
        runtime.pointerGetAttributes(end).type == runtime.memoryTypeHost
        for end in (address, address + size - 1)
    )


class Cache:
    """Pinned blocks, idle or lent, that together stay within a budget."""

    def __init__(self) -> None:
        self._budget = DEFAULT_BUDGET
        self._total = 0
        self._idle: list[StagingBuffer] = []
        # Reentrant, because a destructor that packs can run at any allocation.
        self._lock = threading.RLock()

    @property
    def chunk_size(self) -> int:
        """The largest block of which two fit the budget, so that copies can overlap."""
        half = self._budget // 2
        if half < SMALLEST_BLOCK:
            return SMALLEST_BLOCK if self._budget >= SMALLEST_BLOCK else LARGEST_CHUNK
        return min(LARGEST_CHUNK, 1 << (half.bit_length() - 1))

    def lend(self, size: int) -> StagingBuffer | None:
        """A block of at least `size` bytes, or None if there is no room. Never waits for one."""
        size = max(SMALLEST_BLOCK, 1 << (size - 1).bit_length())
        with self._lock:
            self._idle.sort(key=lambda block: len(block.memory))
            sizes = [len(block.memory) for block in self._idle]
            if size in sizes:
                return self._idle.pop(sizes.index(size))
            if self._total + size > self._budget:
                if sizes and sizes[-1] > size:
                    return self._idle.pop()
                if self._total - sum(sizes) + size > self._budget:
                    return None
                self._shrink_to(self._budget - size)
            block = _pinned_block(size)
            if block is not None:
                self._total += size
            return block

    def take_back(self, block: StagingBuffer) -> None:
        """No copy may still be queued on `block`."""
        if block.pinned:
            with self._lock:
                self._idle.append(block)
                self._shrink_to(self._budget)

    def resize(self, budget: int) -> None:
        with self._lock:
            self._budget = budget
            self._shrink_to(budget)

    def _shrink_to(self, total: int) -> None:
        while self._total > total and self._idle:
            self._total -= len(self._idle.pop().memory)


CACHE = Cache()


def configure(*, pinned_bytes: int = DEFAULT_BUDGET) -> None:
    """Bound the pinned memory that this process keeps for staging. The default is 256 MiB.

    Idle memory over the new bound is unpinned now, and memory in use when its copy ends.
    """
    CACHE.resize(_checked_size(pinned_bytes, "pinned_bytes"))


def pinned_buffer(nbytes: int) -> memoryview:
    """A writable, uninitialised buffer that the device copies to and from directly.

    Pinning is slow, so keep the buffer and reuse it. It does not count against the staging budget,
    and is unpinned when its last view dies.
    """
    size = _checked_size(nbytes, "nbytes")
    block = _pinned_block(size) if size else None
    return (block or pageable_buffer(size)).memory


def _checked_size(size: int, name: str) -> int:
    size = operator.index(size)
    if size < 0:
        raise ValueError(f"{name} must be 0 or more, not {size}")
    return size
