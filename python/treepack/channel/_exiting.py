"""Telling the channels how this process ends: in good order, or with an error."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
from types import FrameType, TracebackType

from treepack import _native


def describe(error: BaseException, frames: TracebackType | None) -> str:
    """The message of the `ProducerError` that consumers get."""
    import traceback

    return describe_trace(error, "".join(traceback.format_exception(type(error), error, frames)))


def describe_trace(error: BaseException, trace: str) -> str:
    text = f"a producer (pid {os.getpid()}) raised {type(error).__name__}\n\n{trace.rstrip()}"
    return text.encode(errors="backslashreplace").decode()


def is_failure(error: BaseException) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return not isinstance(error, GeneratorExit)


@functools.cache
def install_hooks() -> None:
    from multiprocessing import util

    atexit.register(_native.prepare_to_exit)
    # It refuses once the interpreter has begun to exit.
    with contextlib.suppress(RuntimeError):
        threading._register_atexit(_report_failure)  # type: ignore[attr-defined]
    _finalize_at_exit(None)
    util.register_after_fork(install_hooks, _finalize_at_exit)


def _finalize_at_exit(_: object) -> None:
    """Workers bypass `atexit`, and a main process may join its children before that runs."""
    from multiprocessing import util

    util.Finalize(None, _report_failure, exitpriority=1)
    util.Finalize(None, _native.prepare_to_exit, exitpriority=0)


def _report_failure() -> None:
    """Runs before a process waits for its threads, and before it waits for its children.

    Which comes first depends on the version of Python. A channel logs only the first report.
    """
    if (text := _worker_failure() or _program_failure()) is not None:
        _native.report_failure(text)


def _worker_failure() -> str | None:
    """`multiprocessing` has no hook for a worker's outcome, so it is read from the stack."""
    from multiprocessing.process import BaseProcess

    bootstrap = BaseProcess._bootstrap.__code__  # type: ignore[attr-defined]
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not bootstrap:
        frame = frame.f_back
    if frame is None:
        return None
    # A forked worker also sees any exception that its parent was handling.
    _, error, frames = sys.exc_info()
    if error is not None and frames is not None and frames.tb_frame is frame:
        return describe(error, frames.tb_next) if is_failure(error) else None
    if status := frame.f_locals.get("exitcode"):
        return f"a producer (pid {os.getpid()}) failed, and exited with status {status}"
    return None


def _program_failure() -> str | None:
    # Shells and test runners set these too, for exceptions that did not end the program.
    error, frames = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    if error is None or frames is None or frames.tb_frame.f_back or hasattr(sys, "ps1"):
        return None
    return describe(error, frames)
