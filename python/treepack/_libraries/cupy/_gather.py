"""The kernel with which CuPy gathers small and strided arrays, and the table that it reads."""

from __future__ import annotations

import functools
import operator
from importlib import resources
from typing import Any

import numpy as np

from treepack._arrays.cuda import warn_once
from treepack._libraries.cupy.arrays import load_cupy, on_another_thread
from treepack.cuda._backend import StagingBuffer
from treepack.cuda._chunks import ADDRESS, OFFSET, SIZE, Box, Chunk, Run

THREADS = 128
# A strided array is shared out among blocks of threads in pieces of this size.
_PIECE_SIZE = 16 << 10
# The words of the kernel's `Piece`.
_PIECE_WORDS = 5
_SOURCE, _TARGET, _SIZE, _FIRST, _LAYOUT = range(_PIECE_WORDS)


@functools.cache
def kernel_for(device: int) -> Any:
    """The kernel, compiled for `device`; None if that cannot be done."""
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
