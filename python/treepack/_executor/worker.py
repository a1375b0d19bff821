"""A worker's process, and the messages that it exchanges with the manager.

A task is `(function, args, kwargs)`. A reply is `(worker, trace, value)`, where the value is an
exception if there is a traceback. A worker's first reply says that it has started.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import threading
import traceback
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

from treepack import _native
from treepack.channel import Channel
from treepack.errors import PackError

_PARENT_CHECK_SECONDS = 0.25


def send_task(tasks: Channel, function: Any, args: Any, kwargs: Any) -> None:
    # Quicker than letting the codec refuse it first. No `bytes` is callable.
    is_named = type(function) in (FunctionType, BuiltinFunctionType, bytes)
    tasks.put((pickle.dumps(function) if is_named else function, args, kwargs))


def run_chunk(function: Callable[..., Any], calls: list[Any]) -> list[Any]:
    return [function(*arguments) for arguments in calls]


def work(number: int, tasks: Channel, replies: Channel, initializer: Any, initargs: Any) -> None:
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    try:
        if initializer is not None:
            initializer(*initargs)
    except BaseException as error:
        _reply_failure(replies, number, error)
        return
    replies.put((number, None, None))
    # Ctrl-C reaches the whole process group, and is for the parent to act on.
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            _answer(tasks._get_frame(None), replies, number)


def _answer(frame: _native.Memory, replies: Channel, number: int) -> None:
    try:
        function, args, kwargs = _native.unpack(frame, allow_pickle=True)
        function = pickle.loads(function) if type(function) is bytes else function
        replies.put((number, None, function(*args, **kwargs)))
    except BaseException as error:
        _reply_failure(replies, number, error)


def _reply_failure(replies: Channel, number: int, error: BaseException) -> None:
    trace = "".join(traceback.format_exception(error))
    try:
        replies.put((number, trace, error))
    except Exception as refusal:
        cause = f"the task raised a {type(error).__name__} that cannot be sent: {refusal}"
        replies.put((number, trace, PackError(cause)))


def _end_with_parent(launcher: int) -> None:
    """The pipe alone would not do, since the parent's other forks hold it open."""
    parent = multiprocessing.parent_process()
    while parent and parent.is_alive() and os.getppid() == launcher:
        parent.join(_PARENT_CHECK_SECONDS)
    os._exit(1)
