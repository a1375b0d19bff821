"""Tracking queued copies, so that their memory stays alive until the device is done with it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Self

from treepack.cuda import _channel_pins
from treepack.cuda._backend import Backend, Event, StagingBuffer
from treepack.cuda._pinned import CACHE, pageable_buffer

# Two blocks are in use at once: the device copies one while the host copies the other.
_BLOCKS_IN_FLIGHT = 2


@dataclass
class _Step:
    backend: Backend
    done: Event | None
    block: StagingBuffer | None = None
    on_done: Callable[[], None] | None = None
    keep_alive: object = None

    def wait(self) -> None:
        # Select the device first. On a thread with no current device, even destroying an event
        # would create a CUDA context on device 0.
        with self.backend.on_device(self.backend.device):
            if self.done is not None:
                self.done.synchronize()
            self.done = self.keep_alive = None


class Pipeline:
    """The steps that were queued on the device and have not been waited for, oldest first.

    A `background` pipeline borrows as many blocks as the budget allows before it waits. If an
    exception leaves the `with` block, the pipeline first waits for all queued copies.
    """

    def __init__(self, *, background: bool = False) -> None:
        self._background = background
        self._steps: deque[_Step] = deque()
        self._blocks: dict[int, StagingBuffer] = {}
        self._registration: ExitStack | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self._close()

    @contextmanager
    def queueing(self, backend: Backend, frame: object) -> Iterator[bool]:
        """A block in which to queue copies. `frame` is the object that owns the frame's memory.

        Yields false if the copies must be staged, even if CUDA reports the memory as pinned.
        """
        with backend.current():
            if self._registration is None:
                self._registration = ExitStack()
                self._allows_direct = self._registration.enter_context(
                    _channel_pins.registered(frame, backend)
                )
            try:
                yield self._allows_direct
            except BaseException:
                self.submit(backend)
                raise

    def borrow(self, backend: Backend, size: int) -> StagingBuffer:
        """A block for the next step. It is not pinned if other calls hold the whole budget."""
        while not self._background and len(self._blocks) >= _BLOCKS_IN_FLIGHT:
            self._finish_oldest()
        while (block := CACHE.lend(backend, size)) is None and self._blocks:
            self._finish_oldest()
        block = block or pageable_buffer(size)
        self._blocks[block.address] = block
        return block

    def submit(
        self,
        backend: Backend,
        block: StagingBuffer | None = None,
        on_done: Callable[[], None] | None = None,
        keep_alive: object = None,
    ) -> None:
        """End a step, which consists of the work queued since the previous one.

        Once that work is done, `keep_alive` is dropped, `on_done` is called, and `block` returns to
        the cache.
        """
        self._steps.append(
            _Step(backend, backend.record_event(sleep=self._background), block, on_done, keep_alive)
        )

    def finish(self) -> None:
        """Wait for every step."""
        try:
            while self._steps:
                self._finish_oldest()
        finally:
            self._close()

    def _finish_oldest(self) -> None:
        self._steps[0].wait()
        step = self._steps.popleft()
        if step.on_done is not None:
            step.on_done()
        if step.block is not None:
            CACHE.take_back(self._blocks.pop(step.block.address))

    def _close(self) -> None:
        # `ExitStack` runs every callback, in reverse order, even if one fails. This waits for the
        # steps, then returns the blocks, and then ends the registration.
        with self._registration or ExitStack() as cleanup:
            while self._blocks:
                cleanup.callback(CACHE.take_back, self._blocks.popitem()[1])
            while self._steps:
                cleanup.callback(self._steps.pop().wait)
