"""Queueing the chunks of transfers, and keeping their memory until the device is done with it."""

from __future__ import annotations

from contextlib import suppress

from treepack import _native
from treepack._arrays.cuda import INVALID_VALUE, DriverError, NamedStream
from treepack._arrays.library import Library
from treepack.cuda import _channel_pins
from treepack.cuda._fallback import download_strided
from treepack.cuda._kernel import kernel_for
from treepack.cuda._pinned import CACHE, Block, pageable_block

# Two chunks are under way at once: the device copies one while the host copies the other.
_STEPS_IN_FLIGHT = 2
_NO_BLOCK = pageable_block(0)
# The host's copies between a frame and a staging block.
_copy_in, _copy_out = _native.Chunk.copy_in, _native.Chunk.copy_out

# Pipelines whose copies could not be waited for. Their memory is never freed or reused.
_abandoned: set[Pipeline] = set()


class Pipeline:
    """The work of one call. It ends with `finish`, or with `close` if nothing is to be copied out.

    A `background` pipeline borrows as many blocks as the budget allows before it waits, and any
    thread may end it.
    """

    __slots__ = "_background", "_blocks", "_kept", "_queueing", "_registration", "_steps"

    def __init__(self, background: bool) -> None:
        self._background = background
        # Oldest first: the end of a chunk's work, its block, and the chunk to copy out, if any.
        self._steps: list[tuple[_native.Event, Block, _native.Chunk | None]] = []
        self._blocks: set[Block] = set()
        self._kept: list[object] = []
        # A stream that may have work which no step covers yet.
        self._queueing: _native.Stream | None = None
        self._registration: _channel_pins.Registration | None = None

    def queue(
        self,
        transfer: _native.Transfer,
        stream: _native.Stream,
        library: Library,
        named: NamedStream | None,
    ) -> None:
        """Queue a transfer. `named` is `stream` for the library, or None if that is current."""
        self._kept.append(transfer)
        self._queueing = stream
        owner = transfer.pinnable
        direct = owner is not None and self._pin(owner, stream) and transfer.is_pinned(stream)
        try:
            self._queue_chunks(transfer, stream, library, named, direct)
        except DriverError as error:
            if not direct or error.code != INVALID_VALUE:
                raise
            # The frame is pinned in several parts, and CUDA refuses to copy across them.
            self._queue_chunks(transfer, stream, library, named, False)
        self._queueing = None

    def finish(self) -> None:
        """Wait for every step."""
        while self._steps:
            self._finish_oldest()
        self._release()

    def close(self) -> None:
        """Wait for whatever was queued, and then release its memory. Call this on any error."""
        _abandoned.add(self)
        with suppress(DriverError):
            if self._queueing:
                self._queueing.synchronize()
            for done, _, _ in self._steps.copy():
                done.wait()
            self._steps.clear()
            _abandoned.discard(self)
            self._release()

    def _pin(self, owner: object, stream: _native.Stream) -> bool:
        """Pin the frame if it is in a pinned channel. Returns false if it must be staged."""
        backing = getattr(owner, "backing", None)
        if backing is None:
            return True
        self._registration = self._registration or _channel_pins.acquire(backing, stream.device)
        return self._registration is not None

    def _queue_chunks(
        self,
        transfer: _native.Transfer,
        stream: _native.Stream,
        library: Library,
        named: NamedStream | None,
        direct: bool,
    ) -> None:
        chunks, gather = transfer.chunks(CACHE.chunk_size, direct, True), None
        if chunks and chunks[0].scratch_size:
            # The stream runs the chunks in order, so one scratch buffer serves them all.
            size = max(chunk.scratch_size for chunk in chunks)
            if not (gather := self._prepare_kernel(size, stream, library, named)):
                download_strided(transfer, stream)
                chunks = transfer.chunks(CACHE.chunk_size, direct, False)
        is_upload = transfer.is_upload
        for chunk in chunks:
            block = self._borrow(stream.device, chunk.block_size)
            if is_upload and not direct:
                _copy_in(chunk, block.memory)
            done = chunk.queue(stream, block.memory, gather, self._background)
            self._steps.append((done, block, None if is_upload or direct else chunk))

    def _prepare_kernel(
        self, size: int, stream: _native.Stream, library: Library, named: NamedStream | None
    ) -> tuple[_native.Kernel, int] | None:
        """The kernel and the address of `size` bytes of scratch memory, if both can be had."""
        try:
            if not (stream.is_primary and (kernel := kernel_for(stream.device))):
                return None
            with library.using_stream(stream.device, named):
                memory, address = library.allocate(size, stream.device)
        except (MemoryError, library.memory_error):
            # A full device is a common reason to download arrays, so this must not be an error.
            return None
        self._kept.append(memory)
        return kernel, address

    def _borrow(self, device: int, size: int) -> Block:
        """A block for the next step. It is not pinned if other calls hold the whole budget."""
        if not size:
            return _NO_BLOCK
        while len(self._steps) >= _STEPS_IN_FLIGHT and not self._background:
            self._finish_oldest()
        while (block := CACHE.lend(device, size)) is None and self._steps:
            self._finish_oldest()
        block = block or pageable_block(size)
        self._blocks.add(block)
        return block

    def _finish_oldest(self) -> None:
        done, block, chunk = self._steps[0]
        done.wait()
        del self._steps[0]
        if chunk is not None:
            _copy_out(chunk, block.memory)
        self._blocks.discard(block)
        CACHE.take_back(block)

    def _release(self) -> None:
        while self._blocks:
            CACHE.take_back(self._blocks.pop())
        if registration := self._registration:
            self._registration = None
            _channel_pins.release(registration)
        self._kept.clear()
