"""A submitted call, and the states of its future."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from typing import TYPE_CHECKING, Any

from treepack import _native
from treepack._arrays.lookup import may_use_cuda
from treepack.channel._python_internals import make_pending_again

if TYPE_CHECKING:
    from treepack.cuda._handover import Mark


def stream_marks() -> Sequence[Mark]:
    """The ends of the work on this thread's CUDA streams, which the pool's thread must follow."""
    if not may_use_cuda():
        return ()
    from treepack.cuda._handover import mark_current_streams

    return mark_current_streams()


class Task:
    __slots__ = "call", "future", "is_running", "marks", "plan"

    def __init__(self, call: tuple[Any, ...], marks: Sequence[Mark]) -> None:
        self.future: Future[Any] = Future()
        self.call, self.marks = call, marks
        # Set if the task was requeued, but its future could not be made pending again.
        self.is_running = False
        # The plan is kept so that no encode hook runs twice if the task goes to another worker.
        self.plan: _native.Plan | None = None

    def begin(self) -> bool:
        """Mark the future as running. Returns False if it is cancelled or has an outcome."""
        try:
            return self.is_running or self.future.set_running_or_notify_cancel()
        except RuntimeError:
            return False

    def revert(self) -> None:
        """Undo `begin` for a task that no worker started, so that it can be cancelled again."""
        self.is_running = not make_pending_again(self.future)

    def succeed(self, result: Any) -> None:
        try:  # noqa: SIM105 - `contextlib.suppress` is slower, and this runs for every task
            self.future.set_result(result)
        except InvalidStateError:
            pass

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)
