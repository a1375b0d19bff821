"""Brings small and strided arrays to the host: with one kernel, or else with plain copies."""

from __future__ import annotations

import ctypes
import functools
import operator
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treepack._arrays.cuda import Lane, load_cupy, warn_once
from treepack.cuda._chunks import ADDRESS, OFFSET, SIZE, Box, Chunk, Run
from treepack.cuda._pinned import StagingBuffer

_THREADS = 128
# A strided array is shared out among blocks of threads in pieces of this size.
_PIECE_SIZE = 16 << 10
# The words of the kernel's `Piece`.
_PIECE_WORDS = 5
_SOURCE, _TARGET, _SIZE, _FIRST, _LAYOUT = range(_PIECE_WORDS)
# Without the kernel, at most this much of a strided array's memory is fetched at a time.
_LARGEST_EXTENT = 8 << 20


@functools.cache
def kernel_for(device: int) -> Any:
    """The kernel, compiled for `device`, which is current; None if that cannot be done."""
    source = resources.files(__package__).joinpath("gather.cu").read_text()
    try:
        kernel = load_cupy().RawKernel(source, "gather")
        kernel.compile()
    except MemoryError:
        raise
    # A broken toolchain raises anything from ImportError to CuPy's CompileException.
    except Exception as error:
        warn_once(
            "cannot compile its gather kernel (CuPy needs NVRTC and the CUDA headers), "
            "and copies small and strided arrays more slowly without it",
            error,
        )
        return None
    return kernel


class Table:
    """What the kernel reads to gather one chunk: the pieces, then the layouts they point to."""

    def __init__(self, chunk: Chunk[Run | Box]) -> None:
        self._chunk = chunk
        self.pieces = sum(_count_pieces(part) for _, part in chunk.parts)
        layouts = sum(2 + 2 * len(part.shape) for _, part in chunk.parts if isinstance(part, Box))
        self.size = 8 * (self.pieces * _PIECE_WORDS + layouts)

    def write(self, block: StagingBuffer) -> None:
        words = np.frombuffer(block.memory, np.int64, self.size // 8)
        end = self.pieces * _PIECE_WORDS
        remaining = words[:end].reshape(-1, _PIECE_WORDS)
        remaining.fill(0)
        for position, part in self._chunk.parts:
            count = _count_pieces(part)
            pieces, remaining = remaining[:count], remaining[count:]
            if isinstance(part, Run):
                pieces[:, _SOURCE] = part.holes[:, ADDRESS]
                pieces[:, _TARGET] = part.holes[:, OFFSET] + (position - part.offset)
                pieces[:, _SIZE] = part.holes[:, SIZE]
                continue
            firsts = np.arange(0, part.size, _PIECE_SIZE)
            pieces[:] = part.address, position, _PIECE_SIZE, 0, end
            pieces[:, _TARGET] += firsts
            pieces[:, _FIRST] = firsts
            pieces[-1, _SIZE] = part.size - firsts[-1]
            layout = _layout(part)
            words[end : end + len(layout)] = layout
            end += len(layout)


def _count_pieces(part: Run | Box) -> int:
    return len(part.holes) if isinstance(part, Run) else -(-part.size // _PIECE_SIZE)


def _layout(box: Box) -> list[int]:
    layout = [len(box.shape), functools.reduce(operator.or_, box.strides[:-1], box.shape[-1])]
    for axis in zip(reversed(box.shape), reversed(box.strides), strict=True):
        layout += axis
    return layout


def gather(lane: Lane, table: Table, block: StagingBuffer, size: int) -> Any:
    """Queue the kernel, and return the device memory that it fills; None if it cannot run.

    The table travels through `block`. The memory is the lane's own, so it may be dropped as soon as
    the copy out of it is queued.
    """
    kernel = kernel_for(lane.device)
    if kernel is None:
        return None
    table_at = size + -size % 8
    try:
        scratch = lane.cuda.alloc(table_at + table.size)
    except MemoryError:
        # A full device is a common reason to move arrays off it.
        return None
    table.write(block)
    lane.copy_to_device(scratch.ptr + table_at, block.address, table.size)
    kernel((table.pieces,), (_THREADS,), (scratch + table_at, scratch), stream=lane.stream)
    return scratch


def copy_plainly(lane: Lane, part: Run | Box, destination: int) -> None:
    """Queue a copy for each array of a run. A box is picked apart on the host, which waits."""
    if isinstance(part, Run):
        for offset, size, address in part.holes[:, [OFFSET, SIZE, ADDRESS]].tolist():
            lane.copy_to_host(destination + offset - part.offset, address, size)
    else:
        memory = memoryview((ctypes.c_char * part.size).from_address(destination))
        _fetch(lane, part.address, part.strides, np.ndarray(part.shape, np.uint8, memory))


def _fetch(lane: Lane, address: int, strides: tuple[int, ...], out: NDArray[np.uint8]) -> None:
    reaches = [(length - 1) * stride for length, stride in zip(out.shape, strides, strict=True)]
    extent = 1 + sum(map(abs, reaches))
    if extent > _LARGEST_EXTENT:
        axis = int(np.argmax(np.abs(reaches)))
        low, high = np.array_split(out, 2, axis)
        _fetch(lane, address, strides, low)
        _fetch(lane, address + low.shape[axis] * strides[axis], strides, high)
        return
    behind = -sum(reach for reach in reaches if reach < 0)
    covering = np.empty(extent, np.uint8)

    lane.copy_to_host(covering.ctypes.data, address - behind, extent)
    lane.stream.synchronize()
    out[...] = np.ndarray(out.shape, np.uint8, covering, behind, strides)
