"""Sends the array columns of a frame to devices, in bulk, and makes the arrays as views."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from treepack._arrays.cuda import CudaUsageError, NamedStream, check_stream_serves, name_stream
from treepack._arrays.library import HOST, Column, Library, with_code
from treepack._io import sources
from treepack.cuda._backend import (
    Backend,
    RefusedError,
    any_backend_class,
    backend_class,
    backend_for,
)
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
    if not columns and device == "source":
        return []
    with sources.reader() as read:
        try:
            return _upload([Column(*it) for it in columns], device, name_stream(stream), read)
        except CudaUsageError as error:
            raise UnpackError(str(error)) from error.__cause__


def _upload(
    columns: list[Column], device: Any, stream: NamedStream | None, read: sources.Read
) -> list[list[Any] | None]:
    groups = _group(columns, _Target(device, stream))
    check_stream_serves(stream, {number for number, _, _ in groups})
    arenas = [
        _Arena(
            library, backend_for(library, number, stream), {at: columns[at] for at in indices}, read
        )
        for (number, library, _), indices in groups.items()
    ]
    try:
        arrays = _fill(arenas, may_be_pinned=True)
    except RefusedError:
        arrays = _fill(arenas, may_be_pinned=False)
    return [arrays.get(index) for index in range(len(columns))]


def _fill(arenas: list[_Arena], *, may_be_pinned: bool) -> dict[int, list[Any]]:
    with Pipeline() as pipeline:
        for arena in arenas:
            arena.fill(pipeline, may_be_pinned)
        # The views are made while the last copies run.
        try:
            arrays = {index: arena.views(index) for arena in arenas for index in arena.columns}
        except (OverflowError, RuntimeError, ValueError) as error:
            raise UnpackError(f"the device cannot hold an array: {error}") from error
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
        return _find_device(number, backend_class(library))

    def check(self) -> None:
        """A device that is not there is refused even if no array would go to it."""
        if self.name.startswith("cuda"):
            _find_device(self._number, any_backend_class())


def _find_device(number: int | None, runtime: type[Backend]) -> int:
    """`number` if that device exists; for None, the current device."""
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
        self, library: Library, backend: Backend, columns: dict[int, Column], read: sources.Read
    ) -> None:
        self.columns, self._library, self._backend, self._read = columns, library, backend, read
        self._sources = sorted(
            (column.data.__array_interface__["data"][0], column.data.size, index)
            for index, column in columns.items()
            if column.data.size
        )

    def _lay_out(self, direct: bool) -> None:
        """Give each column its position, and list the host spans to copy there."""
        self._positions = dict.fromkeys(self.columns, 0)
        self._spans: list[Span] = []
        end = 0
        for address, size, index in self._sources:
            position = end + -end % _ALIGNMENT
            span = Span(position, size, address)
            if direct and self._spans:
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

    def fill(self, pipeline: Pipeline, may_be_pinned: bool) -> None:
        """Allocate, on the stream that will use the arrays, and queue the copies."""
        backend = self._backend
        with pipeline.queueing(backend, next(iter(self.columns.values())).data.base) as is_sound:
            direct = may_be_pinned and is_sound
            direct = direct and all(is_pinned(backend, *it[:2]) for it in self._sources)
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
                room = block.memory
                self._read([(room[it.offset - start :][: it.size], it.address) for it in spans])
                backend.copy_to_device(base + start, block.address, size)
                pipeline.submit(backend, block)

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
