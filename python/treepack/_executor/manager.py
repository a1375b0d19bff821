"""The thread that hands tasks to workers, and replaces those that die.

Each worker has a channel of its own, and at most one task. So no task waits behind another while a
worker is idle, and a death is known to be about that one task.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import threading
import time
from concurrent.futures import Future, InvalidStateError
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import util
from queue import Empty
from typing import Any, NamedTuple

from treepack import _native, codec
from treepack._executor.worker import send_task, work
from treepack.channel import Channel
from treepack.errors import PeerDiedError

_CHECK_SECONDS = 0.1
# Starting is given up on once so many workers in a row have been killed while they started.
_MOST_FALSE_STARTS = 16


class _Task(NamedTuple):
    future: Future[Any]
    call: tuple[Any, Any, Any]


class _Worker:
    def __init__(self, process: Any, tasks: Channel) -> None:
        self.process, self.tasks, self.has_started = process, tasks, False
        self.task: _Task | None = None


class RemoteTraceback(Exception):
    """The cause of a task's exception, to show where in the worker that was raised."""


class Manager:
    def __init__(self, count: int, context: Any, initializer: Any, initargs: Any) -> None:
        self._count, self._context, self._setup = count, context, (initializer, initargs)
        self._pid, self._numbers, self._false_starts = os.getpid(), itertools.count(), 0
        self._pending: collections.deque[_Task] = collections.deque()
        # Held to add a task, and to stop taking them. The collector can call `abandon` inside it.
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._is_shut_down = False
        self._broken: BaseException | None = None
        # Whether the thread could start a task, and so must be told of one.
        self._wants_tasks = False
        # The rest is the thread's alone, once it runs.
        self._workers: dict[int, _Worker] = {}
        self._idle: list[_Worker] = []

    def submit(self, *call: Any) -> Future[Any]:
        future: Future[Any] = Future()
        if os.getpid() != self._pid:
            raise RuntimeError("an Executor belongs to the process that made it")
        with self._lock:
            if self._broken is not None:
                raise self._breakage()
            if self._is_shut_down or not threading.main_thread().is_alive():
                raise RuntimeError("cannot schedule new futures after shutdown")
            if self._thread is None:
                self._start()
            self._pending.append(_Task(future, call))
            if self._wants_tasks:
                self._wants_tasks = False
                self._wake()
        return future

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._is_shut_down = True
            self._wake()
        if cancel_futures:
            for task in self._pending.copy():
                task.future.cancel()
        if wait and self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def abandon(self) -> None:
        self.shutdown(wait=False, cancel_futures=False)

    def _wake(self) -> None:
        if self._thread is not None:
            # The thread closes the channel as it ends.
            with contextlib.suppress(ValueError):
                self._replies.put(None)

    def _start(self) -> None:
        self._replies = Channel(capacity=1 << 62, allow_pickle=True)
        # Forking is safest before there is another thread.
        is_forking = self._context.get_start_method() == "fork"
        while len(self._workers) < (self._count if is_forking else 1):
            self._launch()
        self._thread = threading.Thread(target=self._run, name="treepack.Executor", daemon=False)
        self._thread.start()
        # A process of multiprocessing's joins its children before its threads.
        self._at_exit = util.Finalize(None, self.shutdown, (True, False), exitpriority=10)

    def _launch(self) -> None:
        number, tasks = next(self._numbers), Channel(allow_pickle=True)
        process = self._context.Process(
            target=work, args=(number, tasks, self._replies, *self._setup)
        )
        process.start()
        self._workers[number] = _Worker(process, tasks)

    def _run(self) -> None:
        try:
            next_check = time.monotonic() + _CHECK_SECONDS
            while self._broken is None and self._hand_out():
                self._take_reply(_CHECK_SECONDS)
                if time.monotonic() >= next_check:
                    self._bury_the_dead()
                    if not threading.main_thread().is_alive():
                        self._is_shut_down = True
                    next_check = time.monotonic() + _CHECK_SECONDS
        except BaseException as error:
            self._broken = error
        self._end()

    def _hand_out(self) -> bool:
        """Returns whether there is more to wait for."""
        while self._idle and self._pending:
            task = self._pending.popleft()
            if task.future.running() or task.future.set_running_or_notify_cancel():
                try:
                    send_task(self._idle[-1].tasks, *task.call)
                except BaseException as error:
                    _settle(task.future.set_exception, error)
                else:
                    self._idle.pop().task = task
        if self._idle or len(self._workers) < self._count or self._is_shut_down:
            return self._look_ahead()
        return True

    def _look_ahead(self) -> bool:
        starting = sum(not worker.has_started for worker in self._workers.values())
        unserved = len(self._pending) - starting - len(self._idle)
        for _ in range(min(unserved, self._count - len(self._workers))):
            self._launch()
        with self._lock:
            self._wants_tasks = True
            if self._idle and self._pending:
                self._wake()
            is_busy = self._pending or len(self._idle) < len(self._workers)
            return bool(is_busy) or not self._is_shut_down

    def _take_reply(self, timeout: float) -> None:
        try:
            frame = self._replies._get_frame(timeout)
        except (Empty, PeerDiedError):
            return
        try:
            if (reply := _native.unpack(frame, allow_pickle=True)) is None:
                return
            number, trace, value = reply
        except BaseException as error:
            lazy = codec.view(frame)
            number, trace, value = lazy[0], lazy[1] or "", error
        worker = self._workers[number]
        if trace:
            if not isinstance(value, BaseException):
                value = TypeError(f"the task's exception arrived as a {type(value).__name__}")
            # Its class may be frozen.
            BaseException.__setattr__(value, "__cause__", RemoteTraceback(f'\n"""\n{trace}"""'))
        task, worker.task = worker.task, None
        if task is None and trace is not None:
            self._broken = value
            return
        worker.has_started, self._false_starts = True, 0
        self._idle.append(worker)
        if task is not None:
            _settle(task.future.set_result if trace is None else task.future.set_exception, value)

    def _bury_the_dead(self) -> None:
        dead = [number for number, it in self._workers.items() if not it.process.is_alive()]
        # They may have replied first.
        for _ in range(self._replies.qsize() if dead else 0):
            self._take_reply(0)
        for worker in map(self._workers.pop, dead):
            if worker in self._idle:
                self._idle.remove(worker)
            code, pid = worker.process.exitcode, worker.process.pid
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            error = PeerDiedError(f"the worker (pid {pid}) {how}")
            error.pid = pid
            if not worker.has_started:
                self._false_starts += 1
                if code >= 0 or self._false_starts >= _MOST_FALSE_STARTS:
                    self._broken = self._broken or error
            elif worker.task is not None and not worker.tasks.empty():
                # It was dead before it had the task.
                self._pending.appendleft(worker.task)
            elif worker.task is not None:
                _settle(worker.task.future.set_exception, error)
            worker.tasks.close()
            worker.process.close()

    def _breakage(self) -> BrokenProcessPool:
        error = BrokenProcessPool(f"the workers cannot be started: {self._broken!r}")
        error.__cause__ = self._broken
        return error

    def _end(self) -> None:
        with self._lock:
            running = [worker.task for worker in self._workers.values() if worker.task]
            unfinished, self._pending = [*running, *self._pending], collections.deque()
        for task in unfinished:
            _settle(task.future.set_exception, self._breakage())
        for worker in self._workers.values():
            worker.tasks.shutdown()
            if self._broken is not None:
                worker.process.kill()
        for worker in self._workers.values():
            worker.process.join()
            worker.tasks.close()
        self._workers.clear()
        self._idle.clear()
        self._replies.close()
        with self._lock:
            self._at_exit.cancel()


def _settle(outcome: Any, value: Any) -> None:
    # Its owner may have cancelled the future, or given it an outcome.
    with contextlib.suppress(InvalidStateError):
        outcome(value)
