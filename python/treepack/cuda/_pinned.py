"""Pinned host memory, and the bounded cache that staging draws on."""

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
# Blocks come in powers of two, so that trees of similar size share them.
SMALLEST_BLOCK = 64 << 10
LARGEST_CHUNK = 32 << 20


def address_of(buffer: Any) -> int:
    address: int = np.frombuffer(buffer, np.uint8).__array_interface__["data"][0]
    return address


def is_pinned(backend: Backend, address: int, size: int) -> bool:
    """Whoever pinned it. CUDA tells only of single bytes, so a copy may yet be refused."""
    return backend.is_pinned(address) and backend.is_pinned(address + size - 1)


class Pin:
    """Host memory to register with CUDA, which stays mapped until `release`.

    Whoever is to release it must have it before `take`: a Ctrl-C often comes just after that call.
    """

    def __init__(self, runtime: type[Backend], device: int, address: int, size: int) -> None:
        self._runtime, self._device, self._address, self._size = runtime, device, address, size
        self._pid: int | None = None

    def take(self) -> None:
        """The device is current."""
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


# Pages that were unmapped while pinned would still be copied to, so only a release lets them go.
_mapped: dict[Pin, mmap.mmap] = {}


def _unmap(pin: Pin) -> None:
    pin.release()
    del _mapped[pin]


def pageable_buffer(size: int) -> StagingBuffer:
    memory = np.empty(size, np.uint8).data
    return StagingBuffer(memory, address_of(memory), pinned=False)


def pinned_block(runtime: type[Backend], device: int, size: int) -> StagingBuffer | None:
    """`device` is current. The libraries' own pools are unbounded, and round sizes up."""
    try:
        # Shared, or after a fork a write could move a page away from under the device.
        pages = mmap.mmap(-1, size)
        lender, address = np.frombuffer(pages, np.uint8), address_of(pages)
        pin = Pin(runtime, device, address, size)
        _mapped[pin] = pages
        weakref.finalize(lender, _unmap, pin).atexit = False
        pin.take()
    except (OSError, RefusedError) as error:
        warn_once("cannot pin host memory, and copies more slowly without it", error)
        return None
    return StagingBuffer(lender.data, address, pinned=True)


class Cache:
    """Pinned blocks, idle or lent, that together stay within a budget."""

    def __init__(self) -> None:
        self._budget = DEFAULT_BUDGET
        self._total = 0
        # The part of the total that is not in blocks of this cache.
        self._claimed = 0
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

    def lend(self, backend: Backend, size: int) -> StagingBuffer | None:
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
            block = pinned_block(type(backend), backend.device, size)
            if block is not None:
                self._total += size
            return block

    def take_back(self, block: StagingBuffer) -> None:
        """No copy may still be queued on `block`."""
        if block.pinned:
            with self._lock:
                self._idle.append(block)
                self._shrink_to(self._budget)

    def claim(self, size: int) -> bool:
        """Count other pinned memory against the budget, if a quarter is still left for blocks."""
        with self._lock:
            if self._claimed + size > self._budget - self._budget // 4:
                return False
            self._shrink_to(self._budget - size)
            if self._total + size > self._budget:
                return False
            self._claimed += size
            self._total += size
            return True

    def refund(self, size: int) -> None:
        with self._lock:
            self._claimed -= size
            self._total -= size

    @property
    def is_overdrawn(self) -> bool:
        return self._claimed > self._budget - self._budget // 4

    def resize(self, budget: int) -> None:
        with self._lock:
            self._budget = budget
            self._shrink_to(budget)

    def _shrink_to(self, total: int) -> None:
        while self._total > total and self._idle:
            self._total -= len(self._idle.pop().memory)


CACHE = Cache()
