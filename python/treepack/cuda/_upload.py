"""Sends the array columns of a frame to devices, in bulk, and makes the arrays as views."""

from __future__ import annotations

import ctypes
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from treepack import _native
from treepack._arrays import cupy
from treepack._arrays.cuda import (
    CudaUsageError,
    Lane,
    NamedStream,
    check_stream_serves,
    has_cupy,
    name_stream,
)
from treepack._arrays.library import HOST, Column, Library, loaded_classes, with_code
from treepack.cuda._chunks import Span
from treepack.cuda._pinned import CACHE, is_pinned
from treepack.cuda._pipeline import Pipeline
from treepack.errors import UnpackError

# What cudaMalloc gives, and the most that any kernel asks for.
_ALIGNMENT = 256
# Columns this close in a pinned frame go up in one copy, gap and all.
_SLACK = 4096


def upload(columns: Sequence[Any], device: Any, stream: Any) -> list[list[Any] | None]:
    """The device arrays of each column, ready on any stream; None if it stays on the host."""
    try:
        return _upload([Column(*column) for column in columns], device, name_stream(stream))
    except CudaUsageError as error:
        raise UnpackError(str(error)) from error.__cause__


def _upload(
    columns: list[Column], device: Any, stream: NamedStream | None
) -> list[list[Any] | None]:
    arrays: list[list[Any] | None] = [None] * len(columns)
    groups = _group(columns, _Target(device, stream))
    check_stream_serves(stream, {number for number, _, _ in groups})
    arenas = [
        _Arena(number, library, stream, {index: columns[index] for index in indices})
        for (number, library, _), indices in groups.items()
    ]
    pipeline = Pipeline()
    try:
        for arena in arenas:
            arena.fill(pipeline)
        # The views are made while the last copies run.
        for arena in arenas:
            for index in arena.columns:
                try:
                    arrays[index] = arena.views(index)
                except (OverflowError, RuntimeError, ValueError) as error:
                    raise UnpackError(f"the device cannot hold an array: {error}") from error
    finally:
        pipeline.finish()
    return arrays


class _Target:
    """The `device=` argument."""

    def __init__(self, device: Any, stream: NamedStream | None) -> None:
        # A torch.device prints as the string that names it.
        self.name = str(device)
        if not re.fullmatch("cpu|source|cuda(:[0-9]+)?", self.name):
            raise CudaUsageError(
                f'device must be "cpu", "cuda", "cuda:N" or "source", not {device!r}'
            )
        _, _, digits = self.name.partition(":")
        self._number = int(digits) if digits else stream.device if stream else None

    def for_column(self, column: Column, library: Library) -> int:
        if self.name == "cpu":
            return HOST
        if self.name == "source" and column.source_device == HOST:
            return HOST
        number = column.source_device if self.name == "source" else self._number
        return _find_device(number, library)

    def check(self) -> None:
        """A device that is not there is refused even if no array would go to it."""
        if self.name.startswith("cuda"):
            loaded = () if has_cupy() else map(with_code, loaded_classes().values())
            _find_device(
                self._number, next((it for it in loaded if not it.needs_cupy), cupy.LIBRARY)
            )


def _find_device(number: int | None, library: Library) -> int:
    """`number` if that device exists; for None, the library's current device."""
    count, current = library.devices()
    if number is None:
        return int(current())
    if number >= count:
        present = "only cuda:0" if count == 1 else f"cuda:0 to cuda:{count - 1}"
        raise CudaUsageError(
            f"there is no device cuda:{number}; this process has {present}: "
            'name one of those, or unpack with device="cuda" or device="cpu"'
        )
    return number


def _group(columns: list[Column], target: _Target) -> dict[tuple[int, Library, Any], list[int]]:
    """The columns that share an allocation, by device, library and that library's own key."""
    groups = defaultdict(list)
    for index, column in enumerate(columns):
        place = with_code(column.code).place(column.dtype)
        if place and (number := target.for_column(column, place[0])) != HOST:
            groups[number, *place].append(index)
    if not groups:
        target.check()
    return groups


class _Arena:
    """One device allocation, from one library, and its columns."""

    def __init__(
        self, device: int, library: Library, stream: NamedStream | None, columns: dict[int, Column]
    ) -> None:
        self.columns, self._device, self._library = columns, device, library
        self._stream = library.stream_on(device, stream)
        self._lane = Lane(device, self._stream) if library.needs_cupy or has_cupy() else None
        self._lay_out()

    def _lay_out(self) -> None:
        """Give each column its position, and list the host spans to copy there."""
        sources = sorted(
            (column.data.__array_interface__["data"][0], column.data.size, index)
            for index, column in self.columns.items()
            if column.data.size
        )
        self._direct = self._lane is not None and self._all_pinned(self._lane, sources)
        self._positions = dict.fromkeys(self.columns, 0)
        self._spans: list[Span] = []
        end = 0
        for address, size, index in sources:
            position = end + -end % _ALIGNMENT
            span = Span(position, size, address)
            if self._direct and self._spans:
                last = self._spans[-1]
                distance = address - last.address
                # No dtype asks for more than 16 bytes of alignment.
                if distance <= last.size + _SLACK and distance % 16 == 0:
                    position = last.offset + distance
                    span = self._spans.pop()._replace(size=max(last.size, distance + size))
            self._positions[index] = position
            self._spans.append(span)
            end = span.offset + span.size
        # Never empty: CuPy cannot add even 0 to a null pointer.
        self._size = end + -end % _ALIGNMENT or _ALIGNMENT

    @staticmethod
    def _all_pinned(lane: Lane, sources: list[tuple[int, int, int]]) -> bool:
        with lane.current():
            return all(is_pinned(address, size) for address, size, _ in sources)

    def fill(self, pipeline: Pipeline) -> None:
        """Allocate, on the stream that will use the arrays, and queue the copies."""
        library, lane = self._library, self._lane
        self._memory, base = library.allocate(self._size, self._device, self._stream, lane)
        if lane is None:
            library.upload(self._memory, self._spans, self._stream)
        else:
            with pipeline.queueing(lane):
                self._queue(lane, pipeline, base)

    def _queue(self, lane: Lane, pipeline: Pipeline, base: int) -> None:
        if self._direct:
            for span in self._spans:
                lane.copy_to_device(base + span.offset, span.address, span.size)
            pipeline.submit(lane)
            return
        for start, spans in _windows(self._spans, CACHE.chunk_size):
            size = spans[-1].offset + spans[-1].size - start
            block = pipeline.borrow(size)
            for offset, length, address in spans:
                source = (ctypes.c_char * length).from_address(address)
                _native.copy(block.memory[offset - start : offset - start + length], source)
            lane.copy_to_device(base + start, block.address, size)
            pipeline.submit(lane, block)

    def views(self, index: int) -> list[Any]:
        return self._library.views(self._memory, self._positions[index], self.columns[index])


def _windows(spans: list[Span], limit: int) -> list[tuple[int, list[Span]]]:
    """The arena in stretches of `limit` bytes: where each starts, and the spans cut to fit it."""
    windows = defaultdict(list)
    for offset, size, address in spans:
        for start in range(offset - offset % limit, offset + size, limit):
            low, high = max(offset, start), min(offset + size, start + limit)
            windows[start].append(Span(low, high - low, address + low - offset))
    return list(windows.items())
