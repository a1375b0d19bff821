"""Fills the holes that a plan leaves for device arrays."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treepack import _native
from treepack._arrays.cuda import (
    CudaUsageError,
    Lane,
    NamedStream,
    check_stream_serves,
    has_cupy,
    name_stream,
)
from treepack._arrays.dlpack import Foreign
from treepack._arrays.library import with_code
from treepack.cuda import _chunks, _gather
from treepack.cuda._chunks import DENSE, DEVICE, LIBRARY, SIZE, Box, Chunk, Run, Span
from treepack.cuda._pinned import CACHE, StagingBuffer, address_of, is_pinned
from treepack.cuda._pipeline import Pipeline
from treepack.errors import PackError

# Copying a gap of this size is cheaper than starting another copy after it.
_SLACK = 4096


def download(table: bytes, owners: Sequence[Any], destination: memoryview, stream: Any) -> None:
    """Fill the holes, and wait. Bytes between them may be overwritten."""
    Download(table, owners, destination, stream, background=False).finish()


class Download:
    """Queues every copy when it is made, waiting only if it runs out of staging memory.

    One for the `background` writes nothing but the holes, and any thread may `finish` it.
    """

    def __init__(
        self,
        table: bytes,
        owners: Sequence[Any],
        destination: memoryview,
        stream: Any,
        *,
        background: bool,
    ) -> None:
        self._holes = np.frombuffer(table, np.int64).reshape(-1, 6)
        # A freed source would be handed out again while its copy is still queued.
        self._owners = owners
        self._frame = destination
        self._slack = 0 if background else _SLACK
        self._pipeline = Pipeline(background=background)
        self._limit = CACHE.chunk_size
        try:
            self._queue(name_stream(stream))
        except CudaUsageError as error:
            raise PackError(str(error)) from error.__cause__

    def finish(self) -> None:
        self._pipeline.finish()

    def _queue(self, stream: NamedStream | None) -> None:
        if not len(self._holes):
            return
        self._address = address_of(self._frame)
        groups = _group(self._holes)
        check_stream_serves(stream, {device for device, _ in groups})
        streams = [with_code(code).stream_on(device, stream) for device, code in groups]
        if not any(with_code(code).needs_cupy for _, code in groups) and not has_cupy():
            for own, ((_, code), rows) in zip(streams, groups.items(), strict=True):
                for row, span in zip(rows.tolist(), self._spans(rows), strict=True):
                    dense, target = bool(self._holes[row, DENSE]), self._address + span.offset
                    with_code(code).download(self._owners[row], dense, target, span.size, own)
            return
        lanes = [Lane(device, own) for (device, _), own in zip(groups, streams, strict=True)]
        for lane, rows in zip(lanes, groups.values(), strict=True):
            with self._pipeline.queueing(lane):
                producers = self._producers(lane, rows)
                for producer in producers:
                    lane.follow(producer)
                self._queue_lane(lane, rows)
                for producer in producers:
                    producer.follow(lane)

    def _producers(self, lane: Lane, rows: NDArray[np.intp]) -> list[Lane]:
        """The other streams on which foreign arrays among `rows` are written."""
        if Foreign not in set(map(type, self._owners)):
            return []
        owners = (self._owners[row] for row in rows.tolist())
        lanes = (owner.producer for owner in owners if isinstance(owner, Foreign))
        by_stream = {other.stream.ptr: other for other in lanes if other is not None}
        by_stream.pop(lane.stream.ptr, None)
        return list(by_stream.values())

    def _queue_lane(self, lane: Lane, rows: NDArray[np.intp]) -> None:
        dense = self._holes[:, DENSE][rows] != 0
        small = dense & (self._holes[:, SIZE][rows] <= _chunks.SMALL_ARRAY)
        if np.count_nonzero(small) <= _chunks.FEW_ARRAYS:
            small.fill(False)
        spans = self._spans(rows[dense & ~small])
        scattered: Iterator[Run | Box] = itertools.chain(
            _chunks.runs(self._holes, rows[small], self._slack, self._limit),
            self._boxes(rows[~dense]),
        )
        direct = is_pinned(self._address, len(self._frame))
        for chunk in _chunks.chunk_whole(scattered, self._limit):
            self._queue_scattered(lane, chunk, direct)
        if not direct:
            for staged in _chunks.chunk_spans(spans, self._limit):
                self._queue_staged(lane, staged)
        elif spans:
            for span in spans:
                lane.copy_to_host(self._address + span.offset, span.address, span.size)
            self._pipeline.submit(lane)

    def _spans(self, rows: NDArray[np.intp]) -> list[Span]:
        return [Span(*hole) for hole in self._holes[rows, :DEVICE].tolist()]

    def _boxes(self, rows: NDArray[np.intp]) -> Iterator[Box]:
        for row, span in zip(rows.tolist(), self._spans(rows), strict=True):
            owner = self._owners[row]
            array = owner.array if isinstance(owner, Foreign) else owner
            [(_, _, shape, strides, _)] = with_code(self._holes.item(row, LIBRARY)).describe(
                [array]
            )
            itemsize = span.size // math.prod(shape)
            assert strides is not None
            yield from _chunks.boxes(span, shape, strides, itemsize, self._limit)

    def _queue_staged(self, lane: Lane, chunk: Chunk[Span]) -> None:
        block = self._pipeline.borrow(chunk.size)
        for position, span in chunk.parts:
            lane.copy_to_host(block.address + position, span.address, span.size)
        self._pipeline.submit(lane, block, functools.partial(_drain, chunk, block, self._frame))

    def _queue_scattered(self, lane: Lane, chunk: Chunk[Run | Box], direct: bool) -> None:
        # The block carries the table up before the data comes down into it.
        table = _gather.Table(chunk)
        block = self._pipeline.borrow(table.size if direct else max(table.size, chunk.size))
        gathered = _gather.gather(lane, table, block, chunk.size)
        if gathered is None:
            for position, part in chunk.parts:
                target = self._address + part.offset if direct else block.address + position
                _gather.copy_plainly(lane, part, target)
        elif direct:
            for position, offset, size in chunk.stretches():
                lane.copy_to_host(self._address + offset, gathered.ptr + position, size)
        else:
            lane.copy_to_host(block.address, gathered.ptr, chunk.size)
        drain = None if direct else functools.partial(_drain, chunk, block, self._frame)
        self._pipeline.submit(lane, block, drain)


def _group(holes: NDArray[np.int64]) -> dict[tuple[int, int], NDArray[np.intp]]:
    """The rows of each device and library, since each pair has its own current stream."""
    groups = {}
    rows = np.arange(len(holes))
    devices, libraries = holes[:, DEVICE], holes[:, LIBRARY]
    while len(rows):
        device, library = devices.item(0), libraries.item(0)
        alike = (devices == device) & (libraries == library)
        groups[device, library] = rows[alike]
        rest = ~alike
        rows, devices, libraries = rows[rest], devices[rest], libraries[rest]
    return groups


def _drain(chunk: Chunk[Any], block: StagingBuffer, frame: memoryview) -> None:
    for position, offset, size in chunk.stretches():
        _native.copy(frame[offset : offset + size], block.memory[position : position + size])
