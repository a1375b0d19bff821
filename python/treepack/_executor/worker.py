"""A worker's process, and the trees that it exchanges with the manager.

A task is `(function, args, kwargs)`. A reply is the result, or `(traceback, exception)`.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import socket
import threading
import time
import traceback
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from treepack import _native
from treepack._executor import interrupts
from treepack._executor.link import (
    CONTINUES,
    FAILED,
    IN_SLOT,
    STARTED,
    STOP,
    TINY,
    Link,
    claim,
    plan_of,
    split_batch,
    with_flags,
)
from treepack._executor.memory import SharedFile, Slot
from treepack.channel import _tasks
from treepack.errors import PackError

PARENT_CHECK_MILLISECONDS = 1000
# A task that takes longer gains little from a batch.
_TINY_SECONDS = 200e-6


class RemoteTraceback(Exception):
    """The cause of a task's exception, to show where in the worker that was raised."""


def plan_task(function: Any, args: Any, kwargs: Any) -> _native.Plan:
    # A function that is found by its name shares nothing with the arguments, and is quicker to
    # pickle here. Since pickled bytes stand for a function, real bytes are pickled too.
    kind = type(function)
    is_named = kind is FunctionType or (
        kind is BuiltinFunctionType and type(function.__self__) is ModuleType
    )
    return plan_of(
        (pickle.dumps(function) if is_named or kind is bytes else function, args, kwargs)
    )


def unpack_failure(link: Link, message: bytes) -> BaseException:
    error: BaseException
    try:
        trace, error = link.unpack(message)
    except BaseException as refusal:
        trace, error = link.peek(message, 0), refusal
    if not isinstance(error, BaseException):
        error = TypeError(f"the task's exception arrived as a {type(error).__name__}")
    if trace is not None:
        # Its class may be frozen.
        BaseException.__setattr__(error, "__cause__", RemoteTraceback(f'\n"""\n{trace}"""'))
    return error


def run_chunk(function: Callable[..., Any], calls: list[Any]) -> list[Any]:
    return [function(*arguments) for arguments in calls]


def work(
    connection: socket.socket, shared: SharedFile, slot: int, initializer: Any, initargs: Any
) -> None:
    claim(connection)
    os.set_inheritable(shared.file.fileno(), False)
    link = Link(connection, Slot(shared, slot))
    watcher = threading.Thread(
        target=_end_with_parent, args=(connection, os.getppid()), daemon=True
    )
    # With no thread to spare, the worker still ends once it is idle.
    with contextlib.suppress(RuntimeError):
        watcher.start()
    # Ctrl-C reaches the whole process group, and is for the parent to act on.
    with contextlib.suppress(ConnectionError, KeyboardInterrupt):
        interrupts.resume()
        link.send(reply := _initialize(link, initializer, initargs))
        while reply is STARTED and (message := link.receive()) and message != STOP:
            _answer_batch(link, split_batch(message))


def _initialize(link: Link, initializer: Any, initargs: Any) -> bytes:
    try:
        if initializer is not None:
            initializer(*initargs)
    except BaseException as error:
        return _pack_failure(link, error)
    return STARTED


def _answer_batch(link: Link, tasks: list[bytes]) -> None:
    """Each task after the first needs a ticket. The manager takes those to recall the tasks."""
    for number, task in enumerate(tasks, 1):
        deadline = time.monotonic() + _TINY_SECONDS
        reply = _answer(link, task)
        # After a large reply, the slot is the manager's to read.
        is_tiny = time.monotonic() < deadline and not reply[-1] & IN_SLOT
        if not (is_tiny and number < len(tasks) and link.slot.take_ticket()):
            link.send(with_flags(reply, TINY) if is_tiny else reply)
            return
        link.send(with_flags(reply, TINY | CONTINUES))


def _answer(link: Link, message: bytes) -> bytes:
    function = args = kwargs = None
    try:
        function, args, kwargs = link.unpack(message)
        function = pickle.loads(function) if type(function) is bytes else function
        return link.pack(plan_of(function(*args, **kwargs)))
    except BaseException as error:
        return _pack_failure(link, error, (function, args, kwargs))


def _pack_failure(link: Link, error: BaseException, task: object = None) -> bytes:
    trace = "".join(traceback.format_exception(error))
    _tasks.report(task, error, trace)
    try:
        return link.pack(plan_of((trace, error)), FAILED)
    except Exception as refusal:
        cause = f"the task raised a {type(error).__name__} that cannot be sent: {refusal}"
        return link.pack(plan_of((trace, PackError(cause))), FAILED)


def _end_with_parent(connection: socket.socket, parent: int) -> None:
    """The socket alone would not do, since a fork made outside Python holds it open."""
    hangup = select.poll()
    hangup.register(connection, 0)
    while not (events := hangup.poll(PARENT_CHECK_MILLISECONDS)) and os.getppid() == parent:
        pass
    # The socket is invalid if this process closed it, on its way out.
    if not (events and events[0][1] & select.POLLNVAL):
        os._exit(1)
