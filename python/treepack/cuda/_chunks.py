"""Cuts what a frame needs from a device into chunks that each fit one staging block."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

# The columns of a plan's table of holes.
OFFSET, SIZE, ADDRESS, DEVICE, LIBRARY, DENSE = range(6)

# Above this size a copy takes longer than queueing it does, and gathering gains nothing.
SMALL_ARRAY = 64 << 10
# So few small arrays are copied sooner than a kernel is set up.
FEW_ARRAYS = 16
# The gather kernel's widest move.
_ALIGNMENT = 16


class Span(NamedTuple):
    """`size` adjacent bytes at `address`, which belong at `offset`."""

    offset: int
    size: int
    address: int


class Run(NamedTuple):
    """Small dense arrays that are neighbours in the frame, as rows of the table of holes."""

    offset: int
    size: int
    holes: NDArray[np.int64]


class Box(NamedTuple):
    """A strided array, seen as one of bytes: its last axis has a stride of 1."""

    offset: int
    size: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


Part = TypeVar("Part", bound=Span | Run | Box)


@dataclass
class Chunk(Generic[Part]):
    """Parts, each with its position in a staging block."""

    parts: list[tuple[int, Part]] = field(default_factory=list)
    size: int = 0

    def position_for(self, part: Part) -> int:
        """Neighbours in the frame stay neighbours, so that they can be moved as one."""
        if self.parts:
            last = self.parts[-1][1]
            if last.offset + last.size == part.offset:
                return self.size
        return self.size + -self.size % _ALIGNMENT

    def add(self, part: Part) -> None:
        position = self.position_for(part)
        self.parts.append((position, part))
        self.size = position + part.size

    def stretches(self) -> list[tuple[int, int, int]]:
        """(position, offset, size) of the fewest copies between the block and the frame."""
        merged: list[tuple[int, int, int]] = []
        for position, part in self.parts:
            if merged and merged[-1][1] + merged[-1][2] == part.offset:
                start, offset, size = merged.pop()
                merged.append((start, offset, size + part.size))
            else:
                merged.append((position, part.offset, part.size))
        return merged


def chunk_spans(spans: Iterable[Span], limit: int) -> Iterator[Chunk[Span]]:
    """Full chunks: a span is cut wherever one ends."""
    chunk: Chunk[Span] = Chunk()
    for span in spans:
        while (room := limit - chunk.position_for(span)) < span.size:
            if room > 0:
                chunk.add(Span(span.offset, room, span.address))
                span = Span(span.offset + room, span.size - room, span.address + room)
            yield chunk
            chunk = Chunk()
        chunk.add(span)
    if chunk.parts:
        yield chunk


def chunk_whole(parts: Iterable[Run | Box], limit: int) -> Iterator[Chunk[Run | Box]]:
    """Chunks of parts that are each within `limit` already."""
    chunk: Chunk[Run | Box] = Chunk()
    for part in parts:
        if chunk.position_for(part) + part.size > limit:
            yield chunk
            chunk = Chunk()
        chunk.add(part)
    if chunk.parts:
        yield chunk


def runs(holes: NDArray[np.int64], rows: NDArray[np.intp], slack: int, limit: int) -> Iterator[Run]:
    """Group `rows` of `holes`. A run covers gaps of up to `slack` bytes, but never another hole."""
    if not len(rows):
        return
    chosen = holes if len(rows) == len(holes) else holes[rows]
    starts = chosen[:, OFFSET]
    ends = starts + chosen[:, SIZE]
    apart = (starts[1:] - ends[:-1] > slack) | (rows[1:] - rows[:-1] > 1)
    for first, stop in itertools.pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(rows)]):
        while first < stop:
            offset, cut = starts.item(first), stop
            if ends.item(stop - 1) - offset > limit:
                cut = int(ends.searchsorted(offset + limit, "right"))
            yield Run(offset, ends.item(cut - 1) - offset, chosen[first:cut])
            first = cut


def boxes(
    span: Span, shape: Sequence[int], strides: Sequence[int], itemsize: int, limit: int
) -> Iterator[Box]:
    """A strided array, with as few axes as describe it, cut along its leading ones."""
    lengths, steps = [itemsize], [1]
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if stride == lengths[0] * steps[0]:
            lengths[0] *= length
        elif length > 1:
            lengths.insert(0, length)
            steps.insert(0, stride)
    return _cut(Box(*span, tuple(lengths), tuple(steps)), limit)


def _cut(box: Box, limit: int) -> Iterator[Box]:
    if box.size <= limit:
        yield box
        return
    length, *inner = box.shape
    row = math.prod(inner)
    count = max(1, limit // row)
    for start in range(0, length, count):
        offset, address = box.offset + start * row, box.address + start * box.strides[0]
        if row > limit:
            yield from _cut(Box(offset, row, address, tuple(inner), box.strides[1:]), limit)
        else:
            rows = min(count, length - start)
            yield Box(offset, rows * row, address, (rows, *inner), box.strides)
