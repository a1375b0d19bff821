"""Splitting the device arrays of a download into chunks that each fit one staging block.

A *hole* is the place that a planned frame leaves for one device array. A *region* is some device
memory that is copied as a unit: a `Span`, a `SmallArrays` or a `StridedArray`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

# The columns of a plan's table of holes. OFFSET is in the frame, and ADDRESS is on the device.
OFFSET, SIZE, ADDRESS, DEVICE, LIBRARY, DENSE = range(6)

# Above this size, a copy takes longer than queueing it does, so gathering arrays gains nothing.
SMALL_ARRAY = 64 << 10
# Up to this many small arrays are faster to copy one by one than to gather with a kernel.
FEW_ARRAYS = 16
# The widest word that the gather kernel copies.
_ALIGNMENT = 16


class Span(NamedTuple):
    """`size` contiguous bytes at `address`, to be copied to `offset` in the destination."""

    offset: int
    size: int
    address: int


class SmallArrays(NamedTuple):
    """Small contiguous arrays that are neighbours in the frame, as rows of the table of holes."""

    offset: int
    size: int
    holes: NDArray[np.int64]


class StridedArray(NamedTuple):
    """A non-contiguous array, described as an array of bytes, so its last stride is 1."""

    offset: int
    size: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


# A region whose bytes are not contiguous on the device, and so must be gathered.
Scattered = SmallArrays | StridedArray
Region = TypeVar("Region", bound=Span | Scattered)


@dataclass
class Chunk(Generic[Region]):
    """The regions that share one staging block, each with its position in that block."""

    regions: list[tuple[int, Region]] = field(default_factory=list)
    size: int = 0

    def position_for(self, region: Region) -> int:
        """Where `region` would go. Neighbours in the frame stay adjacent, to be copied together."""
        if self.regions:
            last = self.regions[-1][1]
            if last.offset + last.size == region.offset:
                return self.size
        return self.size + -self.size % _ALIGNMENT

    def add(self, region: Region) -> None:
        position = self.position_for(region)
        self.regions.append((position, region))
        self.size = position + region.size

    def merged_copies(self) -> list[tuple[int, int, int]]:
        """The fewest copies from the block to the frame, as (block position, offset, size)."""
        merged: list[tuple[int, int, int]] = []
        for position, region in self.regions:
            if merged and merged[-1][1] + merged[-1][2] == region.offset:
                start, offset, size = merged.pop()
                merged.append((start, offset, size + region.size))
            else:
                merged.append((position, region.offset, region.size))
        return merged


def chunk_spans(spans: Iterable[Span], limit: int) -> Iterator[Chunk[Span]]:
    """Pack `spans` into chunks of `limit` bytes, splitting a span where a chunk fills up."""
    chunk: Chunk[Span] = Chunk()
    for span in spans:
        while (free := limit - chunk.position_for(span)) < span.size:
            if free > 0:
                chunk.add(Span(span.offset, free, span.address))
                span = Span(span.offset + free, span.size - free, span.address + free)
            yield chunk
            chunk = Chunk()
        chunk.add(span)
    if chunk.regions:
        yield chunk


def chunk_regions(regions: Iterable[Scattered], limit: int) -> Iterator[Chunk[Scattered]]:
    """Pack `regions` into chunks without splitting any. None may be larger than `limit`."""
    chunk: Chunk[Scattered] = Chunk()
    for region in regions:
        if chunk.position_for(region) + region.size > limit:
            yield chunk
            chunk = Chunk()
        chunk.add(region)
    if chunk.regions:
        yield chunk


def group_small_arrays(
    holes: NDArray[np.int64], rows: NDArray[np.intp], max_gap: int, limit: int
) -> Iterator[SmallArrays]:
    """Group the `rows` of `holes` into regions of at most `limit` bytes.

    A region may include gaps of up to `max_gap` bytes, but never a hole that is not in `rows`.
    """
    if not len(rows):
        return
    chosen = holes if len(rows) == len(holes) else holes[rows]
    starts = chosen[:, OFFSET]
    ends = starts + chosen[:, SIZE]
    starts_new_region = (starts[1:] - ends[:-1] > max_gap) | (rows[1:] - rows[:-1] > 1)
    for first, stop in itertools.pairwise(
        [0, *(np.flatnonzero(starts_new_region) + 1).tolist(), len(rows)]
    ):
        while first < stop:
            offset, cut = starts.item(first), stop
            if ends.item(stop - 1) - offset > limit:
                cut = int(ends.searchsorted(offset + limit, "right"))
            yield SmallArrays(offset, ends.item(cut - 1) - offset, chosen[first:cut])
            first = cut


def split_strided(
    span: Span, shape: Sequence[int], strides: Sequence[int], itemsize: int, limit: int
) -> Iterator[StridedArray]:
    """Merge an array's contiguous axes, and split it along its leading axes to fit in `limit`."""
    lengths, steps = [itemsize], [1]
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if stride == lengths[0] * steps[0]:
            lengths[0] *= length
        elif length > 1:
            lengths.insert(0, length)
            steps.insert(0, stride)
    return _split(StridedArray(*span, tuple(lengths), tuple(steps)), limit)


def _split(array: StridedArray, limit: int) -> Iterator[StridedArray]:
    if array.size <= limit:
        yield array
        return
    length, *inner = array.shape
    row = math.prod(inner)
    count = max(1, limit // row)
    for start in range(0, length, count):
        offset, address = array.offset + start * row, array.address + start * array.strides[0]
        if row > limit:
            yield from _split(
                StridedArray(offset, row, address, tuple(inner), array.strides[1:]), limit
            )
        else:
            rows = min(count, length - start)
            yield StridedArray(offset, rows * row, address, (rows, *inner), array.strides)
