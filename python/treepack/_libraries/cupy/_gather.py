"""The CuPy kernel that gathers small and strided arrays, and the table that describes them."""

from __future__ import annotations

import functools
import operator
from importlib import resources
from typing import Any

import numpy as np

from treepack._arrays.cuda import warn_once
from treepack._libraries.cupy.arrays import load_cupy, on_another_thread
from treepack.cuda._backend import StagingBuffer
from treepack.cuda._chunks import ADDRESS, OFFSET, SIZE, Chunk, Scattered, SmallArrays, StridedArray

THREADS = 128
# A strided array is split into pieces of this size. One thread block copies each piece.
_PIECE_SIZE = 16 << 10
# The number of 8-byte fields in the struct `Piece` of gather.cu, and the index of each.
_PIECE_WORDS = 5
_SOURCE, _TARGET, _SIZE, _FIRST, _LAYOUT = range(_PIECE_WORDS)


@functools.cache
def kernel_for(device: int) -> Any:
    """The kernel, compiled for `device`, or None if it cannot be compiled."""
    source = resources.files(__package__).joinpath("gather.cu").read_text()
    try:
        kernel = load_cupy().RawKernel(source, "gather")
        on_another_thread(device, kernel.compile)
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
    """The kernel's input for one chunk: an array of pieces, then the layouts that they point to."""

    def __init__(self, chunk: Chunk[Scattered]) -> None:
        self._chunk = chunk
        self.pieces = sum(_count_pieces(region) for _, region in chunk.regions)
        layouts = sum(
            2 + 2 * len(region.shape)
            for _, region in chunk.regions
            if isinstance(region, StridedArray)
        )
        self.size = 8 * (self.pieces * _PIECE_WORDS + layouts)

    def write(self, block: StagingBuffer) -> None:
        words = np.frombuffer(block.memory, np.int64, self.size // 8)
        end = self.pieces * _PIECE_WORDS
        remaining = words[:end].reshape(-1, _PIECE_WORDS)
        remaining.fill(0)
        for position, region in self._chunk.regions:
            count = _count_pieces(region)
            pieces, remaining = remaining[:count], remaining[count:]
            if isinstance(region, SmallArrays):
                pieces[:, _SOURCE] = region.holes[:, ADDRESS]
                pieces[:, _TARGET] = region.holes[:, OFFSET] + (position - region.offset)
                pieces[:, _SIZE] = region.holes[:, SIZE]
                continue
            firsts = np.arange(0, region.size, _PIECE_SIZE)
            pieces[:] = region.address, position, _PIECE_SIZE, 0, end
            pieces[:, _TARGET] += firsts
            pieces[:, _FIRST] = firsts
            pieces[-1, _SIZE] = region.size - firsts[-1]
            layout = _layout(region)
            words[end : end + len(layout)] = layout
            end += len(layout)


def _count_pieces(region: Scattered) -> int:
    return len(region.holes) if isinstance(region, SmallArrays) else -(-region.size // _PIECE_SIZE)


def _layout(array: StridedArray) -> list[int]:
    """The words of a layout, in the form that gather.cu describes."""
    layout = [len(array.shape), functools.reduce(operator.or_, array.strides[:-1], array.shape[-1])]
    for axis in zip(reversed(array.shape), reversed(array.strides), strict=True):
        layout += axis
    return layout
