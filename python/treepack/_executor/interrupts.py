"""Puts off Ctrl-C while a process forks. Python would raise it in a fork hook, and discard it."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

# The program's handler and the signals that it has missed, while another handler is in its place.
_deferred: list[tuple[Any, list[Any]]] = []


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """A process that is forked inside this block must call `resume`."""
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
    if _deferred:
        handler, missed = _deferred.pop()
        signal.signal(signal.SIGINT, handler)
        for arguments in missed:
            handler(*arguments)
