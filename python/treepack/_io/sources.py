"""How an upload gets a frame's bytes into its staging blocks: from memory, or from a file."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from treepack import _native
from treepack.errors import UnpackError

# Fills each buffer with the bytes at its address.
Read = Callable[[list[tuple[memoryview, int]]], None]

# Several reads at once keep a disk's queue full, and share the copying from the page cache.
_THREADS = 8
_LARGEST_READ = 4 << 20
# For less, a call and a thread cost more than the faults of the map.
_SMALLEST_READ = 256 << 10


class _File(NamedTuple):
    descriptor: int
    # Where it is mapped.
    addresses: range


_next_file: ContextVar[_File | None] = ContextVar("treepack_next_file", default=None)


@contextmanager
def from_file(descriptor: int, content: memoryview) -> Iterator[None]:
    """The next upload reads that file in place of `content`, which is an unchanged map of it."""
    start = np.frombuffer(content, np.uint8).ctypes.data
    token = _next_file.set(_File(descriptor, range(start, start + len(content))))
    try:
        yield
    finally:
        _next_file.reset(token)


@contextmanager
def reader() -> Iterator[Read]:
    file = _next_file.get()
    if file is None or not hasattr(os, "preadv"):
        yield _copy
        return
    # Hooks run after this upload. They can change the map, and start uploads of their own.
    _next_file.set(None)
    with ThreadPoolExecutor(_THREADS, "treepack-read") as threads:
        yield functools.partial(_read, file, threads)


def _copy(parts: list[tuple[memoryview, int]]) -> None:
    for room, address in parts:
        _native.copy(room, (ctypes.c_char * len(room)).from_address(address))


def _read(file: _File, threads: ThreadPoolExecutor, parts: list[tuple[memoryview, int]]) -> None:
    reads = []
    try:
        for room, address in parts:
            # What was inflated is not in the file.
            if len(room) < _SMALLEST_READ or address not in file.addresses:
                _copy([(room, address)])
                continue
            for start in range(0, len(room), _LARGEST_READ):
                piece, offset = room[start:][:_LARGEST_READ], address + start - file.addresses.start
                try:
                    reads.append(threads.submit(_read_all, file.descriptor, piece, offset))
                except RuntimeError:
                    # There are no more threads to be had, or the main one has ended.
                    _read_all(file.descriptor, piece, offset)
        for read in reads:
            read.result()
    finally:
        # The block must not be lent again while a thread writes to it.
        wait(reads)


def _read_all(descriptor: int, room: memoryview, offset: int) -> None:
    while room:
        count = os.preadv(descriptor, [room], offset)
        if count == 0:
            raise UnpackError("the file was cut short while it was being read")
        room, offset = room[count:], offset + count
