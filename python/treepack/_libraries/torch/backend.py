"""CUDA through torch alone. It has no calls that take addresses, so tensors are laid over them."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from treepack._arrays.cuda import CHECKLIST, CudaUsageError
from treepack.cuda._backend import Allocation, Backend, Event, RefusedError, StagingBuffer
from treepack.cuda._chunks import ADDRESS, OFFSET, SIZE, Box, Chunk, Run

# CUDA's numbers.
_PORTABLE, _LEGACY_STREAM = 1, (0, 1)
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Gathering takes a few 8-byte indices for each word, so it goes this many at a time.
_WORDS_AT_ONCE = 2 << 20


class TorchBackend(Backend):
    @staticmethod
    def count_devices() -> int:
        try:
            if not torch.cuda.is_available():
                raise RuntimeError("this build of torch has no CUDA, or sees no device")
            # Only this tells a forked child from its parent.
            torch.cuda.init()
        except RuntimeError as error:
            advice = f'{CHECKLIST}; or unpack with device="cpu"'
            raise CudaUsageError(f"torch finds no usable GPU ({error}): {advice}") from error
        return int(torch.cuda.device_count())

    @staticmethod
    def current_device() -> int:
        return int(torch.cuda.current_device())

    @staticmethod
    def on_device(device: int) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = torch.cuda.device(device)
        return context

    @staticmethod
    def pin(address: int, size: int) -> None:
        # torch's own pinned memory comes in powers of two, and is never given back.
        _check(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE))

    @staticmethod
    def unpin(address: int) -> None:
        _check(torch.cuda.cudart().cudaHostUnregister(address))

    @staticmethod
    def is_pinned(address: int) -> bool:
        return bool(_on_host(address, 1).is_pinned())

    @functools.cached_property
    def _own_stream(self) -> Any:
        if isinstance(self.stream.owner, torch.cuda.Stream):
            return self.stream.owner
        if self.stream.handle in _LEGACY_STREAM:
            return torch.cuda.default_stream(self.device)
        return torch.cuda.ExternalStream(self.stream.handle, self.device)

    @functools.cached_property
    def _place(self) -> Any:
        return torch.device("cuda", self.device)

    @contextmanager
    def _entered(self) -> Iterator[None]:
        # By itself, leaving the stream would make a context on the device that was current.
        with torch.cuda.device(self.device), torch.cuda.stream(self._own_stream):
            yield

    def _is_capturing(self) -> bool:
        return bool(torch.cuda.is_current_stream_capturing())

    def allocate(self, size: int) -> Allocation:
        memory = torch.empty(size, dtype=torch.uint8, device=self._place)
        return Allocation(memory, memory.data_ptr())

    def copy_to_host(self, destination: int, source: int, size: int) -> None:
        _copy(_on_host(destination, size), self._on_device(source, size))

    def copy_to_device(self, destination: int, source: int, size: int) -> None:
        _copy(self._on_device(destination, size), _on_host(source, size))

    def mark(self, *, sleep: bool = False) -> Event:
        event: Event = self._own_stream.record_event(torch.cuda.Event(blocking=sleep))
        return event

    def follow(self, other: Backend) -> None:
        self._own_stream.wait_event(other.mark())

    def table_size(self, chunk: Chunk[Run | Box]) -> int:
        return 3 * 8 * sum(len(part.holes) for _, part in chunk.parts if isinstance(part, Run))

    def gather(self, chunk: Chunk[Run | Box], block: StagingBuffer) -> Allocation | None:
        runs = [(position, part) for position, part in chunk.parts if isinstance(part, Run)]
        try:
            scratch = self.allocate(chunk.size)
            if runs:
                self._gather_runs(runs, scratch.memory, block)
            for position, part in chunk.parts:
                if isinstance(part, Box):
                    self._gather_box(part, position, scratch.memory)
        except torch.cuda.OutOfMemoryError:
            # A full device is a common reason to move arrays off it.
            return None
        return scratch

    def _gather_runs(self, runs: list[tuple[int, Run]], scratch: Any, block: StagingBuffer) -> None:
        """One `take` from a tensor that spans all the arrays, where `cat` needs a view of each."""
        sources = np.concatenate([run.holes[:, ADDRESS] for _, run in runs])
        sizes = np.concatenate([run.holes[:, SIZE] for _, run in runs])
        targets = np.concatenate([run.holes[:, OFFSET] + (at - run.offset) for at, run in runs])
        width = _width([int(np.bitwise_or.reduce(sources | sizes | targets))])
        lowest, end = int(sources.min()), int(targets[-1] + sizes[-1])
        words = self._on_device(lowest, int((sources + sizes).max()) - lowest).view(_WORDS[width])
        # In words, for each array: where it starts, how far its source is, and where that ends.
        rows = np.frombuffer(block.memory, np.int64, 3 * len(sizes)).reshape(3, -1)
        rows[0], rows[1] = targets, sources - lowest - targets
        rows[2] = sources - lowest + sizes - width
        rows //= width
        table = self.allocate(rows.nbytes)
        self.copy_to_device(table.address, block.address, rows.nbytes)
        starts, shifts, lasts = table.memory.view(torch.int64).view(3, -1).unbind()
        out = scratch[:end].view(_WORDS[width])
        for first in range(int(rows[0, 0]), len(out), _WORDS_AT_ONCE):
            stop = min(first + _WORDS_AT_ONCE, len(out))
            places = torch.arange(first, stop, device=self._place)
            arrays = torch.searchsorted(starts[1:], places, right=True)
            # A gap repeats the word before it, since nothing beyond an array may be read.
            places = torch.minimum(torch.add(places, shifts.take(arrays)), lasts.take(arrays))
            torch.take(words, places, out=out[first:stop])

    def _gather_box(self, box: Box, position: int, scratch: Any) -> None:
        (*lengths, run), steps = box.shape, box.strides[:-1]
        width = _width([box.address, position, run, *steps])
        extent = run + sum((n - 1) * step for n, step in zip(lengths, steps, strict=True))
        shape, strides = (*lengths, run // width), (*(step // width for step in steps), 1)
        source = self._on_device(box.address, extent).view(_WORDS[width])
        target = scratch[position : position + box.size].view(_WORDS[width]).view(shape)
        target.copy_(source.as_strided(shape, strides))

    def _on_device(self, address: int, size: int) -> Any:
        interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
        lender = SimpleNamespace(__cuda_array_interface__=interface)
        return torch.as_tensor(lender, device=self._place)


BACKEND = TorchBackend


def _check(status: Any) -> None:
    if int(status):
        # The next kernel would be blamed for it, and only such a launch clears it.
        with suppress(RuntimeError):
            torch.ones(1, device="cuda")
        raise RefusedError(f"CUDA error {int(status)}")


def _width(numbers: Iterable[int]) -> int:
    """Of the widest word that divides them all."""
    bits = functools.reduce(operator.or_, numbers, 8)
    return bits & -bits


def _on_host(address: int, size: int) -> Any:
    # By address, because torch warns about a read-only buffer even if it is only read.
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


def _copy(destination: Any, source: Any) -> None:
    try:
        destination.copy_(source, non_blocking=True)
    except RuntimeError as error:
        if "CUDA error: invalid argument" in str(error):
            raise RefusedError(str(error)) from error
        raise
