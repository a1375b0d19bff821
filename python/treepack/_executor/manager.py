"""A pool's thread: it listens to the workers, replaces those that die, and ends the pool."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import socket
import threading
import time
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import util
from typing import Any

from treepack._executor import interrupts
from treepack._executor.dispatcher import Dispatcher
from treepack._executor.launcher import Launcher, Worker
from treepack._executor.link import CONTINUES, STARTED, socket_pair
from treepack._executor.task import Task
from treepack._executor.template import UNKNOWN_STATUS, TemplateDiedError
from treepack._executor.worker import unpack_failure
from treepack.errors import PeerDiedError

_CHECK_SECONDS = 0.1
# Starting is given up on once so many workers in a row have been killed while they started.
_MOST_FALSE_STARTS = 16
# A pool's start waits this long for another's thread, which may itself be waiting for the starter.
_PAUSE_SECONDS = 2

_running: set[Manager] = set()


class Manager:
    def __init__(self, count: int, context: Any, initializer: Any, initargs: Any) -> None:
        self._new_launcher = functools.partial(Launcher, count, context, initializer, initargs)
        self._is_forking = context.get_start_method() == "fork"
        self._pid, self._false_starts = os.getpid(), 0
        self._dispatcher = Dispatcher(count)
        self._pending, self._idle = self._dispatcher.pending, self._dispatcher.idle
        # Held to add a task or a worker, and to stop taking tasks. The collector can call
        # `abandon` inside it.
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._has_ended = threading.Event()
        self._is_shut_down = False
        self._broken: BaseException | None = None
        # Whether the thread could start a task, and so must be told of one.
        self._wants_tasks = False
        # By the descriptor of their link.
        self._workers: dict[int, Worker] = {}
        self._starting: set[Worker] = set()
        self._next_check, self._check_seconds = 0.0, _CHECK_SECONDS

    def submit(self, *call: Any) -> Future[Any]:
        task = Task(call)
        if os.getpid() != self._pid:
            raise RuntimeError("an Executor belongs to the process that made it")
        with self._lock:
            if self._broken is not None:
                raise self._breakage()
            if self._is_shut_down or not threading.main_thread().is_alive():
                raise RuntimeError("cannot schedule new futures after shutdown")
            if self._thread is None:
                self._start()
            elif not self._is_forking and self._needs_worker(len(self._pending) + 1):
                # Here, so that it gets the program's present environment. The thread tries again.
                with contextlib.suppress(OSError):
                    self._launch()
            self._pending.append(task)
            if self._wants_tasks:
                self._wants_tasks = False
                self._wake()
        return task.future

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._is_shut_down = True
            self._wake()
        if cancel_futures:
            self._dispatcher.cancel_pending()
        if wait and self._thread and self._thread is not threading.current_thread():
            # Some versions of Python take a thread for ended once Ctrl-C has interrupted a `join`.
            self._has_ended.wait()
            self._thread.join()

    def abandon(self) -> None:
        self.shutdown(wait=False, cancel_futures=False)

    def _wake(self) -> None:
        if self._thread is not None:
            # The thread has been told already, or has ended.
            with contextlib.suppress(OSError):
                self._waker.send(b"!", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _start(self) -> None:
        """If this fails or is interrupted, nothing is left, and the next `submit` starts again."""
        self._resources = resources = contextlib.ExitStack()
        try:
            self._launcher = resources.enter_context(contextlib.closing(self._new_launcher()))
            self._poller = resources.enter_context(select.epoll())
            self._waker, self._wakeups = map(resources.enter_context, socket_pair())
            self._poller.register(self._wakeups, select.EPOLLIN)
            if self._is_forking:
                self._fork_all()
            else:
                self._launch()
            # A process of multiprocessing's joins its children before its threads.
            at_exit = util.Finalize(None, self.shutdown, (True, False), exitpriority=10)
            resources.callback(at_exit.cancel)
            thread = threading.Thread(target=self._run, name="treepack.Executor", daemon=False)
            thread.start()
            self._thread = thread
        except BaseException:
            if os.getpid() != self._pid:
                # A signal's handler raised in a new fork, before multiprocessing had taken it over.
                os._exit(1)
            self._release(kill=True)
            raise

    def _fork_all(self) -> None:
        """Other pools pause meanwhile, or the forks could inherit an import that never ends."""
        with contextlib.ExitStack() as paused:
            for other in _running.copy():
                lock = other._dispatcher.in_codec
                if other._pid == self._pid and lock.acquire(timeout=_PAUSE_SECONDS):
                    paused.callback(lock.release)
            while self._launcher.free_slots:
                with interrupts.deferred():
                    self._launch()
            with interrupts.deferred():
                self._launcher.start_template()

    def _needs_worker(self, tasks: int) -> bool:
        return bool(self._launcher.free_slots) and tasks > len(self._starting) + len(self._idle)

    def _launch(self) -> None:
        worker = self._launcher.launch()
        self._workers[worker.link.socket.fileno()] = worker
        self._starting.add(worker)
        self._poller.register(worker.link.socket, select.EPOLLIN)

    def _run(self) -> None:
        with self._lock:
            if self._thread is not threading.current_thread():
                return
        _running.add(self)
        try:
            while self._broken is None and self._hand_out():
                self._wait()
        except BaseException as error:
            self._broken = error
        try:
            self._end()
        finally:
            _running.discard(self)
            self._has_ended.set()

    def _hand_out(self) -> bool:
        """Returns whether there is more to wait for."""
        while True:
            self._dispatcher.hand_out()
            if not (self._idle or self._launcher.free_slots or self._is_shut_down):
                self._wants_tasks = False
                return True
            self._add_workers()
            with self._lock:
                if not (self._idle and self._pending):
                    self._wants_tasks = True
                    return not self._is_shut_down or self._is_busy()

    def _is_busy(self) -> bool:
        return bool(self._pending) or any(worker.tasks for worker in self._workers.values())

    def _add_workers(self) -> None:
        """Where none can be added, those that are left do the work."""
        while self._needs_worker(len(self._pending)):
            try:
                with self._lock:
                    if self._needs_worker(len(self._pending)):
                        self._launch()
            except (OSError, MemoryError, TemplateDiedError) as error:
                if self._workers:
                    return
                if isinstance(error, TemplateDiedError):
                    raise
                if (task := self._pending.popleft()).begin():
                    task.fail(error)

    def _wait(self) -> None:
        timeout = self._dispatcher.timeout() or self._check_seconds
        for descriptor, _ in self._poller.poll(timeout, 64):
            if worker := self._workers.get(descriptor):
                self._receive(worker)
            else:
                self._wakeups.recv(1)
        self._dispatcher.attend(now := time.monotonic())
        if now >= self._next_check:
            self._check()

    def _receive(self, worker: Worker) -> None:
        while True:
            try:
                message = worker.link.receive(socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except ConnectionResetError:
                # Linux reports a reset, not an end, if the peer left a packet unread.
                self._dispatcher.remove(worker, has_read_batch=False)
                message = b""
            if not message:
                self._hang_up(worker)
            elif worker.tasks:
                self._dispatcher.take_reply(worker, message)
                if message[-1] & CONTINUES:
                    continue
            elif message == STARTED:
                worker.has_started, self._false_starts = True, 0
                self._idle.append(worker)
                self._starting.discard(worker)
            else:
                self._broken = unpack_failure(worker.link, message)
            return

    def _hang_up(self, worker: Worker) -> None:
        if not worker.has_hung_up:
            worker.has_hung_up = True
            self._poller.unregister(worker.link.socket)
            # Its exit code follows in a moment.
            self._next_check, self._check_seconds = 0.0, 0.0005
        self._dispatcher.remove(worker)

    def _check(self) -> None:
        self._check_seconds = min(2 * self._check_seconds, _CHECK_SECONDS)
        self._next_check = time.monotonic() + self._check_seconds
        # Not only those that hung up: another process may hold a dead worker's socket open.
        for worker in self._workers.copy().values():
            is_awaited = worker.tasks or worker.has_hung_up or not worker.has_started
            if is_awaited and self._launcher.has_ended(worker):
                self._bury(worker)
        self._dispatcher.free_idle_slots()
        if not threading.main_thread().is_alive():
            self._is_shut_down = True

    def _bury(self, worker: Worker) -> None:
        if not worker.has_hung_up:
            # It may have replied first.
            self._receive(worker)
        self._hang_up(worker)
        with self._lock:
            del self._workers[worker.link.socket.fileno()]
            self._starting.discard(worker)
        status = self._launcher.reap(worker)
        self._dispatcher.deliver()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        how = "died" if status == UNKNOWN_STATUS else how
        error = PeerDiedError(f"the worker (pid {worker.pid}) {how}")
        error.pid = worker.pid
        if worker.tasks:
            worker.tasks.pop().fail(error)
        elif not worker.has_started:
            self._false_starts += 1
            if 0 <= status < UNKNOWN_STATUS or self._false_starts >= _MOST_FALSE_STARTS:
                self._broken = self._broken or error

    def _breakage(self) -> BrokenProcessPool:
        error = BrokenProcessPool(f"the workers cannot be started: {self._broken!r}")
        error.__cause__ = self._broken
        return error

    def _end(self) -> None:
        with self._lock:
            pending = self._pending.copy()
            self._pending.clear()
        try:
            self._dispatcher.deliver()
            running = [task for worker in self._workers.values() for task in worker.tasks]
            for task in [*running, *filter(Task.begin, pending)]:
                task.fail(self._breakage())
        finally:
            self._release(kill=self._broken is not None)

    def _release(self, kill: bool) -> None:
        workers, self._workers = self._workers.values(), {}
        self._idle.clear()
        self._starting.clear()
        for worker in workers:
            self._launcher.stop(worker, kill)
        for worker in workers:
            self._launcher.reap(worker)
        with self._lock:
            self._resources.close()
