"""Pinned host memory, and a size-limited cache of pinned staging blocks."""

from __future__ import annotations

import contextlib
import mmap
import os
import threading
import weakref
from typing import Any

import numpy as np

from treepack._arrays.cuda import warn_once
from treepack.cuda._backend import Backend, RefusedError, StagingBuffer

DEFAULT_BUDGET = 256 << 20
# Block sizes are powers of two, so that trees of similar size can reuse the same blocks.
SMALLEST_BLOCK = 64 << 10
LARGEST_CHUNK = 32 << 20


def address_of(buffer: Any) -> int:
    address: int = np.frombuffer(buffer, np.uint8).__array_interface__["data"][0]
    return address


def is_pinned(backend: Backend, address: int, size: int) -> bool:
    """Whether a range seems to be pinned, by us or by anyone else.

    Only its first and last bytes are checked, so CUDA may still refuse to copy it.
    """
    return backend.is_pinned(address) and backend.is_pinned(address + size - 1)


class Pin:
    """The registration of some host memory with CUDA. The memory must stay mapped until `release`.

    Arrange for `release` before calling `acquire`. Pinning is slow, so a Ctrl-C is often raised
    just as `acquire` returns.
    """

    def __init__(self, runtime: type[Backend], device: int, address: int, size: int) -> None:
        self._runtime, self._device, self._address, self._size = runtime, device, address, size
        self._pid: int | None = None

    def acquire(self) -> None:
        """Pin the memory. The device must be current."""
        self._pid = os.getpid()
        try:
            self._runtime.pin(self._address, self._size)
        except RefusedError:
            self._pid = None
            raise

    def release(self) -> None:
        if self._pid == os.getpid():
            with self._runtime.on_device(self._device), contextlib.suppress(RefusedError):
                self._runtime.unpin(self._address)
        self._pid = None


# Keeps each block mapped until it is unpinned. If pinned pages were unmapped, CUDA would still use
# them for whatever is mapped at their addresses next.
_mapped: dict[Pin, mmap.mmap] = {}


def _unmap(pin: Pin) -> None:
    pin.release()
    del _mapped[pin]


def pageable_buffer(size: int) -> StagingBuffer:
    memory = np.empty(size, np.uint8).data
    return StagingBuffer(memory, address_of(memory), pinned=False)


def pinned_block(runtime: type[Backend], device: int, size: int) -> StagingBuffer | None:
    """Allocate pinned memory, or warn and return None. `device` must be current.

    The libraries' own pinned pools are not used, because they are unbounded and round sizes up.
    """
    try:
        # The map is shared. In a private one, a write after a fork would copy the page, and the
        # device would go on using the old page.
        pages = mmap.mmap(-1, size)
        owner, address = np.frombuffer(pages, np.uint8), address_of(pages)
        pin = Pin(runtime, device, address, size)
        _mapped[pin] = pages
        weakref.finalize(owner, _unmap, pin).atexit = False
        pin.acquire()
    except (OSError, RefusedError) as error:
        warn_once("cannot pin host memory, and copies more slowly without it", error)
        return None
    return StagingBuffer(owner.data, address, pinned=True)


class Cache:
    """Pinned blocks, idle or in use, whose total size stays within a budget."""

    def __init__(self) -> None:
        self._budget = DEFAULT_BUDGET
        self._total = 0
        # How much of `_total` is pinned channel memory, and not blocks of this cache.
        self._charged = 0
        self._idle: list[StagingBuffer] = []
        # Reentrant, because any allocation can run a destructor that calls `pack`.
        self._lock = threading.RLock()

    @property
    def chunk_size(self) -> int:
        """The largest block size of which two fit in the budget, so that copies can overlap."""
        half = self._budget // 2
        if half < SMALLEST_BLOCK:
            return SMALLEST_BLOCK if self._budget >= SMALLEST_BLOCK else LARGEST_CHUNK
        return min(LARGEST_CHUNK, 1 << (half.bit_length() - 1))

    def lend(self, backend: Backend, size: int) -> StagingBuffer | None:
        """A block of at least `size` bytes, or None if the budget is used up. It never waits."""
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
            block = pinned_block(type(backend), backend.device, size)
            if block is not None:
                self._total += size
            return block

    def take_back(self, block: StagingBuffer) -> None:
        """Return a block to the cache. All copies that use the block must have finished."""
        if block.pinned:
            with self._lock:
                self._idle.append(block)
                self._shrink_to(self._budget)

    def charge(self, size: int) -> bool:
        """Charge other pinned memory to the budget, if that leaves a quarter of it for blocks."""
        with self._lock:
            if self._charged + size > self._budget - self._budget // 4:
                return False
            self._shrink_to(self._budget - size)
            if self._total + size > self._budget:
                return False
            self._charged += size
            self._total += size
            return True

    def refund(self, size: int) -> None:
        """Undo `charge`."""
        with self._lock:
            self._charged -= size
            self._total -= size

    @property
    def is_over_budget(self) -> bool:
        """Whether the budget has been lowered so far that some charged memory must be unpinned."""
        return self._charged > self._budget - self._budget // 4

    def resize(self, budget: int) -> None:
        with self._lock:
            self._budget = budget
            self._shrink_to(budget)

    def _shrink_to(self, total: int) -> None:
        while self._total > total and self._idle:
            self._total -= len(self._idle.pop().memory)


CACHE = Cache()
