"""Pinned host memory, and a size-limited cache of pinned staging blocks."""

from __future__ import annotations

import contextlib
import mmap
import os
import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from treepack import _native
from treepack._arrays.cuda import DriverError, warn_once

DEFAULT_BUDGET = 256 << 20
# Block sizes are powers of two, so that trees of similar size can reuse the same blocks.
SMALLEST_BLOCK = 64 << 10
LARGEST_CHUNK = 32 << 20


@dataclass(slots=True, eq=False)
class Block:
    """Host memory that serves as the source or the destination of device copies."""

    memory: memoryview
    is_pinned: bool


class Pin:
    """The registration of some host memory with CUDA. The memory must stay mapped until `release`.

    Arrange for `release` before calling `acquire`. Pinning is slow, so a Ctrl-C is often raised
    just as `acquire` returns.
    """

    def __init__(self, device: int, address: int, size: int) -> None:
        self._device, self._address, self._size = device, address, size
        self._pid: int | None = None

    def acquire(self) -> None:
        self._pid = os.getpid()
        try:
            _native.cuda_driver().pin(self._device, self._address, self._size)
        except DriverError:
            self._pid = None
            raise

    def release(self) -> None:
        if self._pid == os.getpid():
            with contextlib.suppress(DriverError):
                _native.cuda_driver().unpin(self._device, self._address)
        self._pid = None


# Keeps each block mapped until it is unpinned. If pinned pages were unmapped, CUDA would still use
# them for whatever is mapped at their addresses next.
_mapped: dict[Pin, mmap.mmap] = {}


def _unmap(pin: Pin) -> None:
    pin.release()
    del _mapped[pin]


def pageable_block(size: int) -> Block:
    return Block(np.empty(size, np.uint8).data, is_pinned=False)


def pinned_block(device: int, size: int) -> Block | None:
    """Allocate pinned memory, or warn and return None.

    The libraries' own pinned pools are not used, because they are unbounded and round sizes up.
    """
    try:
        # The map is shared. In a private one, a write after a fork would copy the page, and the
        # device would go on using the old page.
        pages = mmap.mmap(-1, size)
        owner = np.frombuffer(pages, np.uint8)
        pin = Pin(device, owner.__array_interface__["data"][0], size)
        _mapped[pin] = pages
        weakref.finalize(owner, _unmap, pin).atexit = False
        pin.acquire()
    except (OSError, DriverError) as error:
        warn_once("cannot pin host memory, and copies more slowly without it", error)
        return None
    return Block(owner.data, is_pinned=True)


class Cache:
    """Pinned blocks, idle or in use, whose total size stays within a budget."""

    def __init__(self) -> None:
        self._budget, self.chunk_size = DEFAULT_BUDGET, _chunk_size(DEFAULT_BUDGET)
        self._total = 0
        # How much of `_total` is pinned channel memory, and not blocks of this cache.
        self._charged = 0
        # By size. Taking a block from a list, or adding one, needs no lock.
        self._idle: defaultdict[int, list[Block]] = defaultdict(list)
        # Reentrant, because any allocation can run a destructor that calls `pack`.
        self._lock = threading.RLock()

    def lend(self, device: int, size: int) -> Block | None:
        """A block of at least `size` bytes, or None if the budget is used up. It never waits."""
        size = SMALLEST_BLOCK if size <= SMALLEST_BLOCK else 1 << (size - 1).bit_length()
        try:
            return self._idle[size].pop()
        except IndexError:
            pass
        with self._lock:
            if self._total + size > self._budget:
                if larger := self._take_largest(size):
                    return larger
                idle = sum(each * len(blocks) for each, blocks in self._idle.copy().items())
                if self._total - idle + size > self._budget:
                    return None
                self._shrink_to(self._budget - size)
                if self._total + size > self._budget:
                    return None
            block = pinned_block(device, size)
            if block is not None:
                self._total += size
            return block

    def take_back(self, block: Block) -> None:
        """Return a block to the cache. All copies that use the block must have finished."""
        if block.is_pinned:
            self._idle[len(block.memory)].append(block)
            if self._total > self._budget:
                with self._lock:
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
            self._budget, self.chunk_size = budget, _chunk_size(budget)
            self._shrink_to(budget)

    def _shrink_to(self, total: int) -> None:
        while self._total > total and (block := self._take_largest(0)):
            self._total -= len(block.memory)

    def _take_largest(self, at_least: int) -> Block | None:
        for size, blocks in sorted(self._idle.copy().items(), reverse=True):
            if size >= at_least:
                with contextlib.suppress(IndexError):
                    return blocks.pop()
        return None


def _chunk_size(budget: int) -> int:
    """The largest block size of which two fit in the budget, so that copies can overlap."""
    half = budget // 2
    if half < SMALLEST_BLOCK:
        return SMALLEST_BLOCK if budget >= SMALLEST_BLOCK else LARGEST_CHUNK
    return min(LARGEST_CHUNK, 1 << (half.bit_length() - 1))


CACHE = Cache()
