"""The thread that hands tasks to workers, and replaces those that die.

A worker is given one task at a time, so none waits while another worker is idle. Only tiny tasks,
which cost no more than waking a worker, go in batches. If a batch turns out slow, the tasks that
have not started are recalled. Each task has its own reply, so a death is about one known task.
"""

from __future__ import annotations

import collections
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

from treepack._executor.launcher import Launcher, Worker
from treepack._executor.link import (
    CONTINUES,
    FAILED,
    IN_SLOT,
    KEPT_BYTES,
    LARGEST_IN_BATCH,
    MOST_IN_BATCH,
    STARTED,
    TINY,
    join_batch,
    socket_pair,
)
from treepack._executor.task import Task
from treepack._executor.template import UNKNOWN_STATUS, TemplateDiedError
from treepack._executor.worker import plan_task, unpack_failure
from treepack.errors import PeerDiedError

_CHECK_SECONDS = 0.1
# While tasks are queued, small results are delivered only this often: waking the thread that waits
# for them costs more than a tiny task does.
_DELIVERY_SECONDS = 0.001
_RECALL_SECONDS = 0.005
# An idle worker's slot is freed after this many checks.
_MOST_IDLE_CHECKS = 10
# Starting is given up on once so many workers in a row have been killed while they started.
_MOST_FALSE_STARTS = 16
# A pool's start waits this long for another's thread, which may itself be waiting for the starter.
_PAUSE_SECONDS = 2

_running: set[Manager] = set()


class Manager:
    def __init__(self, count: int, context: Any, initializer: Any, initargs: Any) -> None:
        self._new_launcher = functools.partial(Launcher, count, context, initializer, initargs)
        self._is_forking = context.get_start_method() == "fork"
        self._count, self._pid, self._false_starts = count, os.getpid(), 0
        self._pending: collections.deque[Task] = collections.deque()
        # Held to add a task or a worker, and to stop taking tasks. The collector can call
        # `abandon` inside it.
        self._lock = threading.RLock()
        # Held while the thread packs or unpacks, which may import modules.
        self._in_codec = threading.Lock()
        self._thread: threading.Thread | None = None
        self._has_ended = threading.Event()
        self._is_shut_down = self._cancels_pending = False
        self._broken: BaseException | None = None
        # Whether the thread could start a task, and so must be told of one.
        self._wants_tasks = False
        # By the descriptor of their link.
        self._workers: dict[int, Worker] = {}
        self._starting: set[Worker] = set()
        # The rest is changed by the thread alone.
        self._idle: list[Worker] = []
        self._next_check, self._check_seconds = 0.0, _CHECK_SECONDS
        self._batch_size = 1
        # Those whose batches may yet be recalled.
        self._batched: set[Worker] = set()
        self._results: list[tuple[Task, Any]] = []
        self._next_delivery = 0.0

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
            self._cancels_pending = True
            for task in self._pending.copy():
                task.future.cancel()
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
                # Ctrl-C reached a new fork before multiprocessing had taken it over.
                os._exit(1)
            self._release(kill=True)
            raise

    def _fork_all(self) -> None:
        """Other pools pause meanwhile, or the forks could inherit an import that never ends."""
        with contextlib.ExitStack() as paused:
            for other in _running.copy():
                if other._pid == self._pid and other._in_codec.acquire(timeout=_PAUSE_SECONDS):
                    paused.callback(other._in_codec.release)
            while self._launcher.free_slots:
                self._launch()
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
            while self._idle and self._pending:
                self._assign(self._idle[-1])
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

    def _assign(self, worker: Worker) -> None:
        size = min(self._batch_size, len(self._pending) // self._count)
        if not (messages := self._pack_batch(worker, max(size, 1))):
            return
        if len(messages) > 1:
            worker.link.slot.set_tickets(len(messages) - 1)
        try:
            worker.link.send(join_batch(messages))
        except ConnectionError:
            self._requeue(worker, keep=0)
            self._hang_up(worker)
        except OSError as error:
            self._requeue(worker, keep=1)
            worker.tasks.pop().fail(error)
        else:
            worker.sent_at, worker.idle_checks = time.monotonic(), 0
            self._idle.pop()
            if len(messages) > 1:
                self._batched.add(worker)

    def _pack_batch(self, worker: Worker, size: int) -> list[bytes]:
        messages: list[bytes] = []
        for _ in range(size):
            if not (task := self._pending.popleft()).begin():
                continue
            try:
                with self._in_codec:
                    task.plan = plan = task.plan or plan_task(*task.call)
                    is_large = plan.size > LARGEST_IN_BATCH
                    message = None if is_large and messages else worker.link.pack(plan)
            except BaseException as error:
                task.fail(error)
                continue
            if message is None:
                self._put_back(task)
                break
            messages.append(message)
            worker.tasks.append(task)
            if is_large:
                break
        return messages

    def _requeue(self, worker: Worker, keep: int) -> None:
        while len(worker.tasks) > keep:
            self._put_back(worker.tasks.pop())

    def _put_back(self, task: Task) -> None:
        task.revert()
        self._pending.appendleft(task)
        if self._cancels_pending:
            task.future.cancel()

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
        timeout = _DELIVERY_SECONDS if self._results or self._batched else self._check_seconds
        for descriptor, _ in self._poller.poll(timeout, 64):
            if worker := self._workers.get(descriptor):
                self._receive(worker)
            else:
                self._wakeups.recv(1)
        now = time.monotonic()
        for worker in [it for it in self._batched if now > it.sent_at + _RECALL_SECONDS]:
            self._recall(worker)
        if self._results and (now >= self._next_delivery or not self._pending):
            self._deliver()
        if now >= self._next_check:
            self._check()

    def _recall(self, worker: Worker) -> None:
        self._batched.remove(worker)
        while worker.link.slot.take_ticket():
            self._put_back(worker.tasks.pop())
            self._batch_size = 1

    def _receive(self, worker: Worker) -> None:
        while True:
            try:
                message = worker.link.receive(socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except ConnectionResetError:
                # It died with its batch unread.
                self._requeue(worker, keep=0)
                message = b""
            if not message:
                self._hang_up(worker)
            elif worker.tasks:
                self._finish(worker.tasks.popleft(), worker, message)
                if message[-1] & CONTINUES:
                    continue
                self._end_batch(worker, message)
            elif message == STARTED:
                worker.has_started, self._false_starts = True, 0
                self._idle.append(worker)
                self._starting.discard(worker)
            else:
                self._broken = unpack_failure(worker.link, message)
            return

    def _finish(self, task: Task, worker: Worker, message: bytes) -> None:
        error = None
        try:
            with self._in_codec:
                if message[-1] & FAILED:
                    error = unpack_failure(worker.link, message)
                else:
                    self._results.append((task, worker.link.unpack(message)))
        except BaseException as refusal:
            error = refusal
        if error is not None or message[-1] & IN_SLOT:
            self._deliver()
        if error is not None:
            task.fail(error)

    def _end_batch(self, worker: Worker, reply: bytes) -> None:
        self._batched.discard(worker)
        self._requeue(worker, keep=0)
        self._idle.append(worker)
        self._batch_size = MOST_IN_BATCH if reply[-1] & TINY else 1

    def _deliver(self) -> None:
        results, self._results = self._results, []
        for task, result in results:
            task.succeed(result)
        self._next_delivery = time.monotonic() + _DELIVERY_SECONDS

    def _hang_up(self, worker: Worker) -> None:
        if not worker.has_hung_up:
            worker.has_hung_up = True
            self._poller.unregister(worker.link.socket)
            # Its exit code follows in a moment.
            self._next_check, self._check_seconds = 0.0, 0.0005
        self._batched.discard(worker)
        self._requeue(worker, keep=1)
        if worker in self._idle:
            self._idle.remove(worker)

    def _check(self) -> None:
        self._check_seconds = min(2 * self._check_seconds, _CHECK_SECONDS)
        self._next_check = time.monotonic() + self._check_seconds
        # Not only those that hung up: another process may hold a dead worker's socket open.
        for worker in self._workers.copy().values():
            is_awaited = worker.tasks or worker.has_hung_up or not worker.has_started
            if is_awaited and self._launcher.has_ended(worker):
                self._bury(worker)
        kept = 0
        for worker in reversed(self._idle):
            if size := worker.link.slot.mapped_size:
                kept, worker.idle_checks = kept + size, worker.idle_checks + 1
                if kept > KEPT_BYTES or worker.idle_checks > _MOST_IDLE_CHECKS:
                    worker.link.slot.free()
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
        self._deliver()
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
            pending, self._pending = self._pending, collections.deque()
        try:
            self._deliver()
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
