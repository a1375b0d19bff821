"""Copies a frame's array columns to devices in bulk. The arrays are views of those copies."""

from __future__ import annotations

import ctypes
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from treepack import _native
from treepack._arrays.cuda import CudaUsageError, NamedStream
from treepack._arrays.library import HOST, Column, Library
from treepack._arrays.lookup import with_code
from treepack._arrays.streams import check_stream_serves, name_stream
from treepack.cuda._backend import (
    Backend,
    RefusedError,
)
from treepack.cuda._choice import any_backend_class, backend_class, backend_for
from treepack.cuda._chunks import Span
from treepack.cuda._pinned import CACHE, is_pinned
from treepack.cuda._pipeline import Pipeline
from treepack.errors import UnpackError

# The alignment that cudaMalloc gives, which is also the most that any kernel needs.
_ALIGNMENT = 256
# Columns with at most this gap between them in a pinned frame are uploaded in one copy.
_MAX_GAP = 4096


def upload(
    columns: Sequence[Any], device: Any, stream: Any, source: _native.ByteSource | None
) -> list[list[Any] | None]:
    """For each column, its device arrays, or None if it stays on the host.

    `source` holds the frame's bytes. The copies have finished when this returns, so the arrays can
    be used on any stream.
    """
    if not columns and device == "source":
        return []
    try:
        return _upload([Column(*fields) for fields in columns], device, name_stream(stream), source)
    except CudaUsageError as error:
        raise UnpackError(str(error)) from error.__cause__


def _upload(
    columns: list[Column],
    device: Any,
    stream: NamedStream | None,
    source: _native.ByteSource | None,
) -> list[list[Any] | None]:
    groups = _group(columns, _Target(device, stream))
    check_stream_serves(stream, {number for number, _, _ in groups})
    arenas = []
    for (number, library, _), indices in groups.items():
        assert source is not None
        own_columns = {index: columns[index] for index in indices}
        arenas.append(_Arena(library, backend_for(library, number, stream), own_columns, source))
    try:
        arrays = _fill(arenas, allow_direct=True)
    except RefusedError:
        # The frame seemed to be pinned, but CUDA refused to copy straight from it.
        arrays = _fill(arenas, allow_direct=False)
    return [arrays.get(index) for index in range(len(columns))]


def _fill(arenas: list[_Arena], *, allow_direct: bool) -> dict[int, list[Any]]:
    with Pipeline() as pipeline:
        for arena in arenas:
            arena.fill(pipeline, allow_direct)
        # The views are made while the last copies are still running.
        try:
            arrays = {index: arena.views(index) for arena in arenas for index in arena.columns}
        except (OverflowError, RuntimeError, ValueError) as error:
            raise UnpackError(f"the device cannot hold an array: {error}") from error
        pipeline.finish()
    return arrays


class _Target:
    """The parsed `device=` argument."""

    def __init__(self, device: Any, stream: NamedStream | None) -> None:
        # `str` turns a torch.device into its name, such as "cuda:1".
        self.name = str(device)
        if not re.fullmatch("cpu|source|cuda(:[0-9]+)?", self.name):
            raise CudaUsageError(
                f'device must be "cpu", "cuda", "cuda:N" or "source", not {device!r}'
            )
        _, _, digits = self.name.partition(":")
        self._number = int(digits) if digits else stream.device if stream else None

    def for_column(self, column: Column, library: Library) -> int:
        """The number of the device that `column` goes to, or `HOST`."""
        if self.name == "cpu":
            return HOST
        if self.name == "source" and column.source_device == HOST:
            return HOST
        number = column.source_device if self.name == "source" else self._number
        return _find_device(number, backend_class(library))

    def check(self) -> None:
        """Raise an error for a device that does not exist, even if no array would go to it."""
        if self.name.startswith("cuda"):
            _find_device(self._number, any_backend_class())


def _find_device(number: int | None, runtime: type[Backend]) -> int:
    """Return `number` if that device exists, or the current device if `number` is None."""
    count = runtime.count_devices()
    if number is None:
        return runtime.current_device()
    if number >= count:
        present = "only cuda:0" if count == 1 else f"cuda:0 to cuda:{count - 1}"
        raise CudaUsageError(
            f"there is no device cuda:{number}; this process has {present}: "
            'name one of those, or unpack with device="cuda" or device="cpu"'
        )
    return number


def _group(columns: list[Column], target: _Target) -> dict[tuple[int, Library, Any], list[int]]:
    """Group the columns that can share an allocation: by device, library and the library's key."""
    groups = defaultdict(list)
    for index, column in enumerate(columns):
        place = with_code(column.code).device_placement(column.dtype)
        if place and (number := target.for_column(column, place[0])) != HOST:
            groups[number, *place].append(index)
    if not groups:
        target.check()
    return groups


class _Arena:
    """One device allocation, made by one library, and the columns that are copied into it."""

    def __init__(
        self,
        library: Library,
        backend: Backend,
        columns: dict[int, Column],
        source: _native.ByteSource,
    ) -> None:
        self.columns, self._library, self._backend, self._source = columns, library, backend, source
        # The host address, the size and the index of each column that has bytes.
        self._host_ranges = sorted(
            (column.data.__array_interface__["data"][0], column.data.size, index)
            for index, column in columns.items()
            if column.data.size
        )

    def _lay_out(self, direct: bool) -> None:
        """Give each column its position in the arena, and list the host spans to copy there."""
        self._positions = dict.fromkeys(self.columns, 0)
        self._spans: list[Span] = []
        end = 0
        for address, size, index in self._host_ranges:
            position = end + -end % _ALIGNMENT
            span = Span(position, size, address)
            if direct and self._spans:
                last = self._spans[-1]
                distance = address - last.address
                # Merge this column into the last copy. No dtype needs more than 16-byte alignment.
                if distance <= last.size + _MAX_GAP and distance % 16 == 0:
                    position = last.offset + distance
                    span = self._spans.pop()._replace(size=max(last.size, distance + size))
            self._positions[index] = position
            self._spans.append(span)
            end = span.offset + span.size
        # The arena is never empty, because CuPy cannot add even 0 to a null pointer.
        self._size = end + -end % _ALIGNMENT or _ALIGNMENT

    def fill(self, pipeline: Pipeline, allow_direct: bool) -> None:
        """Allocate the arena on the backend's stream, and queue the copies into it.

        A frame in pinned memory is copied directly. Any other goes through staging blocks.
        """
        backend, frame_owner = self._backend, next(iter(self.columns.values())).data.base
        with pipeline.queueing(backend, frame_owner) as frame_allows_direct:
            direct = (
                allow_direct
                and frame_allows_direct
                and all(is_pinned(backend, address, size) for address, size, _ in self._host_ranges)
            )
            self._lay_out(direct)
            self._memory, base = backend.allocate(self._size)
            if direct:
                for span in self._spans:
                    backend.copy_to_device(base + span.offset, span.address, span.size)
                pipeline.submit(backend)
                return
            for start, spans in _windows(self._spans, CACHE.chunk_size):
                size = spans[-1].offset + spans[-1].size - start
                block = pipeline.borrow(backend, size)
                self._stage(spans, start, block.memory)
                backend.copy_to_device(base + start, block.address, size)
                pipeline.submit(backend, block)

    def _stage(self, spans: list[Span], start: int, block: memoryview) -> None:
        """Copy `spans` into `block`, which stands for the arena from offset `start` on."""
        requests: list[tuple[int, memoryview]] = []
        for span in spans:
            destination = block[span.offset - start :][: span.size]
            offset = self._source.offset_of(span.address)
            if offset is None:
                # These bytes were decompressed, or are in a separate buffer of `unpack_parts`.
                _native.copy(destination, (ctypes.c_char * span.size).from_address(span.address))
            else:
                requests.append((offset, destination))
        self._source.read_into(requests)

    def views(self, index: int) -> list[Any]:
        return self._library.device_arrays(
            self._memory, self._positions[index], self.columns[index]
        )


def _windows(spans: list[Span], limit: int) -> list[tuple[int, list[Span]]]:
    """Split the arena into windows of `limit` bytes. Give each one's start and its cut spans."""
    windows = defaultdict(list)
    for offset, size, address in spans:
        for start in range(offset - offset % limit, offset + size, limit):
            low, high = max(offset, start), min(offset + size, start + limit)
            windows[start].append(Span(low, high - low, address + low - offset))
    return list(windows.items())
