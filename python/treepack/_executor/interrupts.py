"""Defers Ctrl-C during a fork, where Python could raise it in a fork hook and discard it."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

# While Ctrl-C is deferred: the program's own handler, and the arguments of each call that it
# missed.
_deferred: list[tuple[Any, list[Any]]] = []


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Defer Ctrl-C until the block ends. A child that is forked inside it must call `resume`."""
    handler, missed = signal.getsignal(signal.SIGINT), list[Any]()
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        _deferred.append((handler, missed))
        signal.signal(signal.SIGINT, lambda *arguments: missed.append(arguments))
        yield
    finally:
        resume()


def resume() -> None:
    """Restore the program's handler, and call it for each signal that it missed."""
    if _deferred:
        handler, missed = _deferred.pop()
        signal.signal(signal.SIGINT, handler)
        for arguments in missed:
            handler(*arguments)
