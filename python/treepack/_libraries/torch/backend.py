"""The CUDA backend that needs only torch.

torch has no calls that take raw addresses, so each address is first wrapped in a tensor.
"""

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
from treepack.cuda._chunks import ADDRESS, OFFSET, SIZE, Chunk, Scattered, SmallArrays, StridedArray

# CUDA's constants: cudaHostRegisterPortable, and the two handles of the legacy default stream.
_PORTABLE, _LEGACY_STREAM = 1, (0, 1)
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Gathering needs a few 8-byte indices for each word that it copies, so it works in batches.
_WORDS_PER_BATCH = 2 << 20


class TorchBackend(Backend):
    @staticmethod
    def count_devices() -> int:
        try:
            if not torch.cuda.is_available():
                raise RuntimeError("this build of torch has no CUDA, or sees no device")
            # `is_available` is still true in a forked child, where CUDA fails. `init` raises there.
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
        # torch's own pinned allocator rounds up to a power of two, and never frees its memory.
        _check(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE))

    @staticmethod
    def unpin(address: int) -> None:
        _check(torch.cuda.cudart().cudaHostUnregister(address))

    @staticmethod
    def is_pinned(address: int) -> bool:
        return bool(_host_tensor(address, 1).is_pinned())

    @functools.cached_property
    def _own_stream(self) -> Any:
        if isinstance(self.stream.owner, torch.cuda.Stream):
            return self.stream.owner
        if self.stream.handle in _LEGACY_STREAM:
            return torch.cuda.default_stream(self.device)
        return torch.cuda.ExternalStream(self.stream.handle, self.device)

    @functools.cached_property
    def _torch_device(self) -> Any:
        return torch.device("cuda", self.device)

    @contextmanager
    def _entered(self) -> Iterator[None]:
        # Select the device first, or leaving the stream would create a context on the old device.
        with torch.cuda.device(self.device), torch.cuda.stream(self._own_stream):
            yield

    def _is_capturing(self) -> bool:
        return bool(torch.cuda.is_current_stream_capturing())

    def allocate(self, size: int) -> Allocation:
        memory = torch.empty(size, dtype=torch.uint8, device=self._torch_device)
        return Allocation(memory, memory.data_ptr())

    def copy_to_host(self, destination: int, source: int, size: int) -> None:
        _copy(_host_tensor(destination, size), self._device_tensor(source, size))

    def copy_to_device(self, destination: int, source: int, size: int) -> None:
        _copy(self._device_tensor(destination, size), _host_tensor(source, size))

    def record_event(self, *, sleep: bool = False) -> Event:
        event: Event = self._own_stream.record_event(torch.cuda.Event(blocking=sleep))
        return event

    def wait_for(self, other: Backend) -> None:
        self._own_stream.wait_event(other.record_event())

    def table_size(self, chunk: Chunk[Scattered]) -> int:
        groups = (region for _, region in chunk.regions if isinstance(region, SmallArrays))
        return 3 * 8 * sum(len(group.holes) for group in groups)

    def gather(self, chunk: Chunk[Scattered], block: StagingBuffer) -> Allocation | None:
        groups = [
            (position, region)
            for position, region in chunk.regions
            if isinstance(region, SmallArrays)
        ]
        try:
            scratch = self.allocate(chunk.size)
            if groups:
                self._gather_small(groups, scratch.memory, block)
            for position, region in chunk.regions:
                if isinstance(region, StridedArray):
                    self._gather_strided(region, position, scratch.memory)
        except torch.cuda.OutOfMemoryError:
            # A full device is a common reason to download arrays, so this must not be an error.
            return None
        return scratch

    def _gather_small(
        self, groups: list[tuple[int, SmallArrays]], scratch: Any, block: StagingBuffer
    ) -> None:
        """Gather with `take` from one tensor that spans all arrays. `cat` needs a view of each."""
        sources = np.concatenate([group.holes[:, ADDRESS] for _, group in groups])
        sizes = np.concatenate([group.holes[:, SIZE] for _, group in groups])
        targets = np.concatenate(
            [group.holes[:, OFFSET] + (start - group.offset) for start, group in groups]
        )
        width = _word_size([int(np.bitwise_or.reduce(sources | sizes | targets))])
        lowest, end = int(sources.min()), int(targets[-1] + sizes[-1])
        extent = int((sources + sizes).max()) - lowest
        words = self._device_tensor(lowest, extent).view(_WORDS[width])
        # The table has three numbers for each array, counted in words: its start in the output, the
        # distance from there to its source, and the last word of its source.
        rows = np.frombuffer(block.memory, np.int64, 3 * len(sizes)).reshape(3, -1)
        rows[0], rows[1] = targets, sources - lowest - targets
        rows[2] = sources - lowest + sizes - width
        rows //= width
        table = self.allocate(rows.nbytes)
        self.copy_to_device(table.address, block.address, rows.nbytes)
        starts, shifts, lasts = table.memory.view(torch.int64).view(3, -1).unbind()
        out = scratch[:end].view(_WORDS[width])
        for first in range(int(rows[0, 0]), len(out), _WORDS_PER_BATCH):
            stop = min(first + _WORDS_PER_BATCH, len(out))
            indices = torch.arange(first, stop, device=self._torch_device)
            arrays = torch.searchsorted(starts[1:], indices, right=True)
            # Fill a gap by repeating the word before it, because reading past an array could fault.
            indices = torch.minimum(torch.add(indices, shifts.take(arrays)), lasts.take(arrays))
            torch.take(words, indices, out=out[first:stop])

    def _gather_strided(self, array: StridedArray, position: int, scratch: Any) -> None:
        (*lengths, row_size), steps = array.shape, array.strides[:-1]
        width = _word_size([array.address, position, row_size, *steps])
        extent = row_size + sum((n - 1) * step for n, step in zip(lengths, steps, strict=True))
        shape, strides = (*lengths, row_size // width), (*(step // width for step in steps), 1)
        source = self._device_tensor(array.address, extent).view(_WORDS[width])
        target = scratch[position : position + array.size].view(_WORDS[width]).view(shape)
        target.copy_(source.as_strided(shape, strides))

    def _device_tensor(self, address: int, size: int) -> Any:
        interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
        exporter = SimpleNamespace(__cuda_array_interface__=interface)
        return torch.as_tensor(exporter, device=self._torch_device)


BACKEND = TorchBackend


def _check(status: Any) -> None:
    if int(status):
        # CUDA remembers the error, and torch would report it for the next kernel. torch has no call
        # that clears it, so launch a dummy kernel.
        with suppress(RuntimeError):
            torch.ones(1, device="cuda")
        raise RefusedError(f"CUDA error {int(status)}")


def _word_size(numbers: Iterable[int]) -> int:
    """The largest word size, up to 8 bytes, that divides all of `numbers`."""
    bits = functools.reduce(operator.or_, numbers, 8)
    return bits & -bits


def _host_tensor(address: int, size: int) -> Any:
    # Wrap the address and not the buffer, because torch warns about any read-only buffer.
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


def _copy(destination: Any, source: Any) -> None:
    try:
        destination.copy_(source, non_blocking=True)
    except RuntimeError as error:
        if "CUDA error: invalid argument" in str(error):
            raise RefusedError(str(error)) from error
        raise
