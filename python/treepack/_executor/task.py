"""A submitted call, and the states of its future."""

from __future__ import annotations

import contextlib
from concurrent.futures import Future, InvalidStateError
from typing import Any

from treepack import _native
from treepack.channel._python_internals import make_pending_again


class Task:
    __slots__ = "call", "future", "is_running", "plan"

    def __init__(self, call: tuple[Any, ...]) -> None:
        self.future: Future[Any] = Future()
        self.call = call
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
