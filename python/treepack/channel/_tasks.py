"""Telling the channels that a pool's task has raised. Its worker goes on, so no exit tells them."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from typing import Any

from treepack.channel import _exiting, _launching

# For each of Python's pools: what wraps a task's exception, the worker's loop, and its task.
_POOLS = {
    "multiprocessing.pool": ("ExceptionWithTraceback", "worker", "task"),
    "concurrent.futures.process": ("_ExceptionWithTraceback", "_process_worker", "call_item"),
}


def report(task: object, error: BaseException, trace: str) -> None:
    """To each channel that `task` was handed."""
    if _exiting.is_failure(error):
        for handle in _launching.handles_in([task]):
            handle._report(_exiting.describe_trace(error, trace))


@functools.cache
def install_hooks() -> None:
    os.register_at_fork(after_in_child=watch_pools)


def watch_pools() -> None:
    """The pools have no hook for a task's outcome, but they pickle its exception in a wrapper."""
    for module, (wrapper, _, _) in _POOLS.items():
        if cls := getattr(sys.modules.get(module), wrapper, None):
            from multiprocessing.reduction import ForkingPickler

            ForkingPickler.register(cls, _reduce_failure)


def _reduce_failure(wrapper: Any) -> Any:
    module = type(wrapper).__module__
    _, loop, name = _POOLS[module]
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == loop and frame.f_globals["__name__"] == module:
            variables = frame.f_locals
            report(variables.get(name), wrapper.exc, wrapper.tb.strip('"\n'))
            # Before Python 3.13 this is a copy, which would keep the task's arguments alive.
            if type(variables) is dict:
                variables.clear()
            break
    return wrapper.__reduce__()
