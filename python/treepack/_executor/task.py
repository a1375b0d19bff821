"""A submitted call, and the states of its future."""

from __future__ import annotations

import contextlib
from concurrent.futures import Future, InvalidStateError
from concurrent.futures._base import PENDING, RUNNING
from typing import Any

from treepack import _native


class Task:
    __slots__ = "call", "future", "plan"

    def __init__(self, call: tuple[Any, ...]) -> None:
        self.future: Future[Any] = Future()
        self.call = call
        # Kept, so that no hook runs again if the task goes to another worker.
        self.plan: _native.Plan | None = None

    def begin(self) -> bool:
        """Mark it as running, unless it was cancelled or its owner gave it an outcome."""
        try:
            return self.future.set_running_or_notify_cancel()
        except RuntimeError:
            return False

    def revert(self) -> None:
        """No worker started it after all, so it can be cancelled again."""
        with self.future._condition:
            if self.future._state == RUNNING:
                self.future._state = PENDING

    def succeed(self, result: Any) -> None:
        try:  # noqa: SIM105 - it would be slower
            self.future.set_result(result)
        except InvalidStateError:
            pass

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)
