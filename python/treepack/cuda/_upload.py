"""Sends the array columns of a frame to devices, in bulk, and makes the arrays as views."""

from __future__ import annotations

import ctypes
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treepack import _native
from treepack.cuda import _torch
from treepack.cuda._chunks import Span
from treepack.cuda._pinned import CACHE, is_pinned
from treepack.cuda._pipeline import Pipeline
from treepack.cuda._runtime import (
    CUPY,
    HOST,
    TORCH,
    CudaUsageError,
    Lane,
    NamedStream,
    check_stream_serves,
    has_cupy,
    load_cupy,
    name_stream,
)
from treepack.errors import UnpackError

# What cudaMalloc gives, and the most that any kernel asks for.
_ALIGNMENT = 256
# Columns this close in a pinned frame go up in one copy, gap and all.
_SLACK = 4096
# The NumPy dtypes that CuPy computes with, bfloat16 aside.
_CUPY_TYPECODES = "?bhilqBHILQefdFD"


class Batch(NamedTuple):
    """An array column, already validated: item `i` has `shapes[i]` and is at `data[starts[i]]`."""

    data: NDArray[np.uint8]
    dtype: Any
    library: int
    flags: int
    source_device: int
    fortran: bool
    starts: Sequence[int]
    shapes: Sequence[tuple[int, ...]]


def upload(batches: Sequence[Any], device: Any, stream: Any) -> list[list[Any] | None]:
    """The device arrays of each batch, ready on any stream; None for one that stays on the host."""
    try:
        return _upload([Batch(*batch) for batch in batches], device, name_stream(stream))
    except CudaUsageError as error:
        raise UnpackError(str(error)) from error.__cause__


def _upload(
    batches: list[Batch], device: Any, stream: NamedStream | None
) -> list[list[Any] | None]:
    arrays: list[list[Any] | None] = [None] * len(batches)
    groups = _group(batches, _Target(device, stream))
    check_stream_serves(stream, {number for number, _ in groups})
    arenas = [
        _Arena(number, dtype, stream, {index: batches[index] for index in indices})
        for (number, dtype), indices in groups.items()
    ]
    pipeline = Pipeline()
    try:
        for arena in arenas:
            arena.fill(pipeline)
        # The views are made while the last copies run.
        for arena in arenas:
            for index in arena.batches:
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

    def for_batch(self, batch: Batch) -> int:
        if self.name == "cpu":
            return HOST
        if self.name == "source" and batch.source_device == HOST:
            return HOST
        number = batch.source_device if self.name == "source" else self._number
        return _find_device(number, batch.library)

    def check(self) -> None:
        """A device that is not there is refused even if no array would go to it."""
        if self.name.startswith("cuda"):
            _find_device(self._number, TORCH if "torch" in sys.modules and not has_cupy() else CUPY)


def _find_device(number: int | None, library: int) -> int:
    """`number` if that device exists; for None, the library's current device."""
    if library == TORCH:
        cuda = _torch.load_torch().cuda
        if not cuda.is_available():
            raise CudaUsageError(
                "torch finds no usable GPU: check that nvidia-smi lists one and that this build of "
                'torch has CUDA, or unpack with device="cpu"'
            )
        count, current = cuda.device_count(), cuda.current_device
    else:
        runtime = load_cupy().cuda.runtime
        count, current = runtime.getDeviceCount(), runtime.getDevice
    if number is None:
        return int(current())
    if number >= count:
        present = "only cuda:0" if count == 1 else f"cuda:0 to cuda:{count - 1}"
        raise CudaUsageError(
            f"there is no device cuda:{number}; this process has {present}: "
            'name one of those, or unpack with device="cuda" or device="cpu"'
        )
    return number


def _group(batches: list[Batch], target: _Target) -> dict[tuple[int, Any], list[int]]:
    """The batches that share an allocation, by device and torch dtype (None for CuPy).

    Tensors of different dtypes are kept apart because `torch.save` refuses them on one storage.
    """
    groups = defaultdict(list)
    for index, batch in enumerate(batches):
        dtype = _torch_dtype(batch) if batch.library == TORCH else None
        held = dtype is not None if batch.library == TORCH else _cupy_holds(batch)
        if held and (number := target.for_batch(batch)) != HOST:
            groups[number, dtype].append(index)
    if not groups:
        target.check()
    return groups


def _torch_dtype(batch: Batch) -> Any:
    torch = _torch.load_torch()
    dtype = getattr(torch, str(batch.dtype), None)
    return dtype if isinstance(dtype, torch.dtype) else None


def _cupy_holds(batch: Batch) -> bool:
    # CuPy can carry other dtypes, but they go back to it only if they came from it.
    if batch.library == CUPY:
        return True
    if batch.dtype.char in _CUPY_TYPECODES:
        return bool(batch.dtype.isnative)
    return bool(batch.dtype.name == "bfloat16" and np.lib.NumpyVersion(np.__version__) >= "2.1.2")


class _Arena:
    """One device allocation, from torch for a torch `dtype` and else from CuPy, and its batches."""

    def __init__(
        self, device: int, dtype: Any, stream: NamedStream | None, batches: dict[int, Batch]
    ) -> None:
        self.batches = batches
        self._device, self._dtype = device, dtype
        self._stream = stream or (None if dtype is None else _torch.current_stream(device))
        self._lane = Lane(device, self._stream) if dtype is None or has_cupy() else None
        self._lay_out()

    def _lay_out(self) -> None:
        """Give each batch its position, and list the host spans to copy there."""
        sources = sorted(
            (batch.data.__array_interface__["data"][0], batch.data.size, index)
            for index, batch in self.batches.items()
            if batch.data.size
        )
        self._direct = self._lane is not None and self._all_pinned(self._lane, sources)
        self._positions = dict.fromkeys(self.batches, 0)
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
        if self._dtype is not None:
            assert self._stream is not None
            torch = _torch.load_torch()
            with _torch.using(self._stream, self._device):
                place = torch.device("cuda", self._device)
                self._memory = torch.empty(self._size, dtype=torch.uint8, device=place)
                if self._lane is None:
                    _torch.upload_spans(self._spans, self._memory)
        if self._lane is not None:
            with pipeline.queueing(self._lane):
                if self._dtype is None:
                    self._memory = self._lane.cuda.alloc(self._size)
                base = self._memory.ptr if self._dtype is None else self._memory.data_ptr()
                self._queue(self._lane, pipeline, base)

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
        batch, position = self.batches[index], self._positions[index]
        if self._dtype is not None:
            from treepack.torch._tensors import mark

            items = self._memory.view(self._dtype)
            views = _torch.tensor_views(items, position, batch.starts, batch.shapes, batch.fortran)
            return [mark(view, batch.flags) for view in views] if batch.flags else views
        ndarray, base, dtype = load_cupy().ndarray, self._memory + position, batch.dtype
        order = "F" if batch.fortran else "C"
        return [
            ndarray(shape, dtype, base + start, None, order)
            for start, shape in zip(batch.starts, batch.shapes, strict=True)
        ]


def _windows(spans: list[Span], limit: int) -> list[tuple[int, list[Span]]]:
    """The arena in stretches of `limit` bytes: where each starts, and the spans cut to fit it."""
    windows = defaultdict(list)
    for offset, size, address in spans:
        for start in range(offset - offset % limit, offset + size, limit):
            low, high = max(offset, start), min(offset + size, start + limit)
            windows[start].append(Span(low, high - low, address + low - offset))
    return list(windows.items())
