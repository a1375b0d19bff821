"""Keeps staging blocks for as long as the device may use them, in either direction."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from treepack._arrays.cuda import Lane
from treepack.cuda._pinned import CACHE, StagingBuffer, pageable_buffer

# One block is being copied by the device while the host copies the other.
_DOUBLE_BUFFERED = 2


class _Step(NamedTuple):
    lane: Lane
    done: Any
    block: StagingBuffer | None
    then: Callable[[], None] | None


class Pipeline:
    """Steps that were queued on the device and not yet waited for, oldest first.

    One that runs in the `background` takes as many blocks as the budget has before it waits.
    """

    def __init__(self, *, background: bool = False) -> None:
        self._background = background
        self._steps: deque[_Step] = deque()
        self._blocks: dict[int, StagingBuffer] = {}
        self._lanes: set[Lane] = set()

    @contextmanager
    def queueing(self, lane: Lane) -> Iterator[None]:
        """Copies are queued in here, so that an exception leaves none in flight."""
        self._lanes.add(lane)
        try:
            with lane.current():
                yield
        except BaseException:
            self._abandon()
            raise

    def borrow(self, size: int) -> StagingBuffer:
        """A block for the next step. It is pageable if others hold the whole budget."""
        while not self._background and len(self._blocks) >= _DOUBLE_BUFFERED:
            self._retire()
        while (block := CACHE.lend(size)) is None and self._blocks:
            self._retire()
        block = block or pageable_buffer(size)
        self._blocks[block.address] = block
        return block

    def submit(
        self, lane: Lane, block: StagingBuffer | None = None, then: Callable[[], None] | None = None
    ) -> None:
        """End a step. Once its copies are done, `then` is called and `block` given back."""
        self._steps.append(_Step(lane, lane.mark(sleep=self._background), block, then))

    def finish(self) -> None:
        """Wait for every step."""
        try:
            while self._steps:
                if self._background:
                    # A new thread starts on device 0, and would make a context there.
                    lane = self._steps[0].lane
                    lane.cuda.Device(lane.device).use()
                self._retire()
        except BaseException:
            self._abandon()
            raise

    def _retire(self) -> None:
        step = self._steps.popleft()
        step.done.synchronize()
        if step.then is not None:
            step.then()
        if step.block is not None:
            CACHE.take_back(self._blocks.pop(step.block.address))

    def _abandon(self) -> None:
        # The stack runs every callback, last first, even if one of them fails.
        with ExitStack() as cleanup:
            while self._blocks:
                cleanup.callback(CACHE.take_back, self._blocks.popitem()[1])
            while self._lanes:
                cleanup.callback(_wait_for, self._lanes.pop())
            self._steps.clear()


def _wait_for(lane: Lane) -> None:
    with lane.current():
        lane.stream.synchronize()
