"""Copying device arrays into the holes that a planned frame leaves for them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treepack import _native
from treepack._arrays.cuda import CudaUsageError, NamedStream
from treepack._arrays.dlpack import Foreign
from treepack._arrays.lookup import with_code
from treepack._arrays.streams import check_stream_serves, name_stream
from treepack.cuda import _chunks
from treepack.cuda._backend import Backend, RefusedError, StagingBuffer
from treepack.cuda._choice import backend_for
from treepack.cuda._chunks import (
    DENSE,
    DEVICE,
    LIBRARY,
    SIZE,
    Chunk,
    Scattered,
    Span,
    StridedArray,
)
from treepack.cuda._fallback import copy_without_gather
from treepack.cuda._pinned import CACHE, address_of, is_pinned
from treepack.cuda._pipeline import Pipeline
from treepack.errors import PackError

# Copying a gap of up to this size between two arrays is cheaper than starting another copy.
_MAX_GAP = 4096


def download(table: bytes, owners: Sequence[Any], destination: memoryview, stream: Any) -> None:
    """Fill the holes, and wait for the copies. The bytes between holes may be overwritten."""
    Download(table, owners, destination, stream, background=False).finish()


class Download:
    """The constructor queues all copies, and waits only if it runs out of staging memory.

    A `background` download writes only the holes, because the rest of the frame is already filled,
    and any thread may call its `finish`.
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
        # Keep the arrays alive, or their memory could be reused while a copy is still queued.
        self._owners = owners
        self._frame = destination
        self._max_gap = 0 if background else _MAX_GAP
        self._background, self._limit = background, CACHE.chunk_size
        try:
            try:
                self._queue(name_stream(stream), allow_direct=True)
            except RefusedError:
                # The frame seemed to be pinned, but CUDA refused to copy straight into it.
                self._queue(name_stream(stream), allow_direct=False)
        except CudaUsageError as error:
            raise PackError(str(error)) from error.__cause__

    def finish(self) -> None:
        self._pipeline.finish()

    def _queue(self, stream: NamedStream | None, *, allow_direct: bool) -> None:
        self._pipeline = Pipeline(background=self._background)
        if not len(self._holes):
            return
        self._address = address_of(self._frame)
        groups = _group(self._holes)
        check_stream_serves(stream, {device for device, _ in groups})
        backends = [backend_for(with_code(code), device, stream) for device, code in groups]
        with self._pipeline:
            for backend, rows in zip(backends, groups.values(), strict=True):
                with self._pipeline.queueing(backend, self._frame.obj) as frame_allows_direct:
                    # Copy after the arrays are written, and before they are next overwritten.
                    producers = self._producers(backend, rows)
                    for producer in producers:
                        backend.wait_for(producer)
                    direct = allow_direct and frame_allows_direct
                    direct = direct and is_pinned(backend, self._address, len(self._frame))
                    self._queue_group(backend, rows, direct)
                    for producer in producers:
                        producer.wait_for(backend)

    def _producers(self, backend: Backend, rows: NDArray[np.intp]) -> list[Backend]:
        """The other streams that write the foreign (DLPack or CUDA-interface) arrays in `rows`."""
        if Foreign not in set(map(type, self._owners)):
            return []
        owners = (self._owners[row] for row in rows.tolist())
        streams = (owner.producer for owner in owners if isinstance(owner, Foreign))
        by_handle = {other.handle: other for other in streams if other is not None}
        by_handle.pop(backend.stream.handle, None)
        return [type(backend)(backend.device, other) for other in by_handle.values()]

    def _queue_group(self, backend: Backend, rows: NDArray[np.intp], direct: bool) -> None:
        dense = self._holes[:, DENSE][rows] != 0
        small = dense & (self._holes[:, SIZE][rows] <= _chunks.SMALL_ARRAY)
        if np.count_nonzero(small) <= _chunks.FEW_ARRAYS:
            small.fill(False)
        spans = self._spans(rows[dense & ~small])
        scattered: Iterator[Scattered] = itertools.chain(
            _chunks.group_small_arrays(self._holes, rows[small], self._max_gap, self._limit),
            self._strided_arrays(rows[~dense]),
        )
        for chunk in _chunks.chunk_regions(scattered, self._limit):
            self._queue_scattered(backend, chunk, direct)
        if not direct:
            for staged in _chunks.chunk_spans(spans, self._limit):
                self._queue_staged(backend, staged)
        elif spans:
            for span in spans:
                backend.copy_to_host(self._address + span.offset, span.address, span.size)
            self._pipeline.submit(backend)

    def _spans(self, rows: NDArray[np.intp]) -> list[Span]:
        return [Span(*hole) for hole in self._holes[rows, :DEVICE].tolist()]

    def _strided_arrays(self, rows: NDArray[np.intp]) -> Iterator[StridedArray]:
        for row, span in zip(rows.tolist(), self._spans(rows), strict=True):
            owner = self._owners[row]
            if isinstance(owner, Foreign):
                shape, strides = owner.shape, owner.strides
            else:
                library = with_code(self._holes.item(row, LIBRARY))
                [(_, _, shape, strides, _)] = library.describe([owner])
            itemsize = span.size // math.prod(shape)
            assert strides is not None
            yield from _chunks.split_strided(span, shape, strides, itemsize, self._limit)

    def _queue_staged(self, backend: Backend, chunk: Chunk[Span]) -> None:
        block = self._pipeline.borrow(backend, chunk.size)
        for position, span in chunk.regions:
            backend.copy_to_host(block.address + position, span.address, span.size)
        self._pipeline.submit(
            backend, block, functools.partial(_copy_to_frame, chunk, block, self._frame)
        )

    def _queue_scattered(self, backend: Backend, chunk: Chunk[Scattered], direct: bool) -> None:
        # The block is used twice: to upload the gather table, and then to receive the data.
        block = self._pipeline.borrow(
            backend, max(backend.table_size(chunk), 0 if direct else chunk.size)
        )
        gathered = backend.gather(chunk, block)
        if gathered is None:
            for position, region in chunk.regions:
                target = self._address + region.offset if direct else block.address + position
                copy_without_gather(backend, region, target)
        elif direct:
            for position, offset, size in chunk.merged_copies():
                backend.copy_to_host(self._address + offset, gathered.address + position, size)
        else:
            backend.copy_to_host(block.address, gathered.address, chunk.size)
        copy_out = None if direct else functools.partial(_copy_to_frame, chunk, block, self._frame)
        self._pipeline.submit(backend, block, copy_out, gathered)


def _group(holes: NDArray[np.int64]) -> dict[tuple[int, int], NDArray[np.intp]]:
    """Group the holes by device and library, because each such pair has its own current stream."""
    groups = {}
    rows = np.arange(len(holes))
    devices, libraries = holes[:, DEVICE], holes[:, LIBRARY]
    while len(rows):
        device, library = devices.item(0), libraries.item(0)
        in_group = (devices == device) & (libraries == library)
        groups[device, library] = rows[in_group]
        rest = ~in_group
        rows, devices, libraries = rows[rest], devices[rest], libraries[rest]
    return groups


def _copy_to_frame(chunk: Chunk[Any], block: StagingBuffer, frame: memoryview) -> None:
    for position, offset, size in chunk.merged_copies():
        _native.copy(frame[offset : offset + size], block.memory[position : position + size])
