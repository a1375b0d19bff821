"""Keeps memory for as long as the device may use it, in either direction."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Self

from treepack.cuda import _shared
from treepack.cuda._backend import Backend, Event, StagingBuffer
from treepack.cuda._pinned import CACHE, pageable_buffer

# One block is being copied by the device while the host copies the other.
_DOUBLE_BUFFERED = 2


@dataclass
class _Step:
    backend: Backend
    done: Event | None
    block: StagingBuffer | None = None
    then: Callable[[], None] | None = None
    kept: object = None

    def wait(self) -> None:
        # On a thread that has no device yet, even destroying an event would make a context.
        with self.backend.on_device(self.backend.device):
            if self.done is not None:
                self.done.synchronize()
            self.done = self.kept = None


class Pipeline:
    """Steps that were queued on the device and not yet waited for, oldest first.

    One that runs in the `background` takes as many blocks as the budget has before it waits.
    An exception that leaves its `with` block leaves nothing in flight.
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
        """Copies are queued in here. `frame` is what owns their bytes on the host.

        Gives false if they must be staged, whatever CUDA says of them.
        """
        with backend.current():
            if self._registration is None:
                self._registration = ExitStack()
                self._may_be_pinned = self._registration.enter_context(
                    _shared.registered(frame, backend)
                )
            try:
                yield self._may_be_pinned
            except BaseException:
                self.submit(backend)
                raise

    def borrow(self, backend: Backend, size: int) -> StagingBuffer:
        """A block for the next step. It is pageable if others hold the whole budget."""
        while not self._background and len(self._blocks) >= _DOUBLE_BUFFERED:
            self._retire()
        while (block := CACHE.lend(backend, size)) is None and self._blocks:
            self._retire()
        block = block or pageable_buffer(size)
        self._blocks[block.address] = block
        return block

    def submit(
        self,
        backend: Backend,
        block: StagingBuffer | None = None,
        then: Callable[[], None] | None = None,
        kept: object = None,
    ) -> None:
        """End a step. Once it is done `kept` is dropped, `then` called and `block` given back."""
        self._steps.append(_Step(backend, backend.mark(sleep=self._background), block, then, kept))

    def finish(self) -> None:
        """Wait for every step."""
        try:
            while self._steps:
                self._retire()
        finally:
            self._close()

    def _retire(self) -> None:
        self._steps[0].wait()
        step = self._steps.popleft()
        if step.then is not None:
            step.then()
        if step.block is not None:
            CACHE.take_back(self._blocks.pop(step.block.address))

    def _close(self) -> None:
        # The stack runs every callback, last first, even if one of them fails.
        with self._registration or ExitStack() as cleanup:
            while self._blocks:
                cleanup.callback(CACHE.take_back, self._blocks.popitem()[1])
            while self._steps:
                cleanup.callback(self._steps.pop().wait)
