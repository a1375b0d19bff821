"""Shared memory for large frames. A pool has one sparse file, with a slot for each worker."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import weakref
from multiprocessing.connection import Connection
from typing import Any

from treepack import _native

_SLOT_SIZE = 1 << 40
# From <linux/falloc.h>: FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE.
_PUNCH_HOLE = 3
# One cache line, which is large enough for a `sem_t`.
_SEMAPHORE_SIZE = 64


class SharedFile:
    """A pool's file. It can be an argument of a `Process` under any start method."""

    def __init__(self, slots: int) -> None:
        import resource

        # The file starts with a semaphore for each slot.
        self.header_size = -(-slots * _SEMAPHORE_SIZE // mmap.PAGESIZE) * mmap.PAGESIZE
        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        size = _SLOT_SIZE
        if limit != resource.RLIM_INFINITY:
            size = min(size, max(limit - self.header_size, 0) // slots)
        self.slot_size = size - size % mmap.PAGESIZE
        # The descriptor is wrapped in a `Connection` only because `multiprocessing` can pass one of
        # those to a new process.
        self.file = Connection(_native.memory_file("treepack-executor", os.O_RDWR | os.O_CLOEXEC))
        os.posix_fallocate(self.file.fileno(), 0, self.header_size)


class Slot:
    """One process's access to a slot. A worker and the manager take turns with it."""

    def __init__(self, shared: SharedFile, number: int) -> None:
        self.number, self._file, self._capacity = number, shared.file, shared.slot_size
        self._offset = shared.header_size + number * shared.slot_size
        self._map = memoryview(b"")
        header = _map(self._file.fileno(), 0, shared.header_size)
        self._semaphore = ctypes.byref(ctypes.c_char.from_buffer(header, number * _SEMAPHORE_SIZE))

    def set_permits(self, count: int) -> None:
        """Allow the worker to start `count` more tasks of its next batch. It must be idle now."""
        _libc().sem_init(self._semaphore, 1, count)

    def take_permit(self) -> bool:
        """Take one permit, if any is left. Each permit goes to exactly one side.

        The worker takes one to start its batch's next task, and the manager to recall a task.
        """
        return not _libc().sem_trywait(self._semaphore)

    @property
    def mapped_size(self) -> int:
        return len(self._map)

    def allocate(self, size: int) -> None:
        """Allocate the first `size` bytes.

        This raises if memory is short. A write to an unallocated page would kill the process.
        """
        if size > self._capacity:
            raise OSError(errno.EFBIG, f"{size} bytes exceed a worker's share of `ulimit -f`")
        # A slot is allocated from its start, so if the last byte is allocated then all are.
        # Checking that is quicker than allocating again.
        last = self._offset + size - 1
        with contextlib.suppress(OSError):
            if os.lseek(self._file.fileno(), last, os.SEEK_DATA) == last:
                return
        os.posix_fallocate(self._file.fileno(), self._offset, size)

    def view(self, size: int) -> memoryview:
        """Map the first `size` bytes, which either side must have allocated."""
        if size > len(self._map):
            self.unmap()
            self._map = _map(self._file.fileno(), self._offset, size)
        return self._map[:size]

    def unmap(self) -> None:
        self._map = memoryview(b"")

    def free(self) -> None:
        """Return the slot's memory to the system."""
        self.unmap()
        _libc().fallocate(self._file.fileno(), _PUNCH_HOLE, self._offset, self._capacity)


def _map(descriptor: int, offset: int, size: int) -> memoryview:
    """Map part of a file through libc.

    Before Python 3.13, each `mmap.mmap` keeps a descriptor open, and a large pool would run out.
    """
    # ctypes caches a class for each array length, so round the length up to a power of two. Only
    # the first `size` bytes are exposed.
    array_class = ctypes.c_char * (1 << size.bit_length())
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | mmap.MAP_POPULATE
    address = _libc().mmap(None, size, protection, flags, descriptor, offset)
    if address == ctypes.c_void_p(-1).value:
        reason = os.strerror(ctypes.get_errno())
        raise MemoryError(f"cannot map {size} bytes of shared memory: {reason}")
    array = array_class.from_address(address)
    weakref.finalize(array, _libc().munmap, address, size).atexit = False
    return memoryview(array).cast("B")[:size]


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, number, offset = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int64
    libc.mmap.argtypes, libc.mmap.restype = (pointer, size, number, number, number, offset), pointer
    libc.munmap.argtypes = pointer, size
    libc.fallocate.argtypes = number, number, offset, offset
    return libc
