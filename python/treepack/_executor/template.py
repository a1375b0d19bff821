"""A process with no threads, which forks the workers that replace dead ones.

A fork copies one thread, and every lock as it is. So a worker forked by the manager's thread could
wait for ever for a lock that the main thread held, to import or to print. The template is forked
with the first workers, before that thread starts, so a replacement inherits what they did.
"""

from __future__ import annotations

import contextlib
import errno
import multiprocessing.connection
import multiprocessing.process
import os
import pickle
import select
import signal
import socket
from collections.abc import Callable
from typing import Any

from treepack._executor import interrupts
from treepack._executor.link import claim, socket_pair
from treepack._executor.worker import PARENT_CHECK_MILLISECONDS

_Work = Callable[[socket.socket, int], None]
_LARGEST_PACKET = 4096
# What multiprocessing reports for a process whose exit status is lost.
UNKNOWN_STATUS = 255


class TemplateDiedError(Exception):
    pass


class Template:
    """Only one thread may use it at a time."""

    def __init__(self, context: Any, work: _Work) -> None:
        self._socket, theirs = socket_pair()
        self._process = context.Process(target=_serve, args=(theirs, context, work))
        self._process.daemon = False
        with theirs:
            try:
                self._process.start()
                # Programs take `active_children()` for the workers, to count them or to kill them.
                forget(self._process)
            except BaseException:
                self._socket.close()
                raise

    def fork(self, connection: socket.socket, slot: int) -> Replacement:
        process = Replacement(lambda: self._ask("fork", slot, [connection.fileno()]))
        process.start()
        return process

    def update(self, process: Replacement, wait: bool) -> None:
        """Give `process` its exit code, if it has ended."""
        try:
            status = self._ask("wait" if wait else "poll", process.pid, [])
        except TemplateDiedError:
            process.kill()
            status = UNKNOWN_STATUS
        if status is not None:
            process.handle.finish(status)

    def close(self) -> None:
        with self._socket, contextlib.suppress(TemplateDiedError):
            self._ask("stop", 0, [])
        self._process.join()

    def _ask(self, request: str, number: int | None, descriptors: list[int]) -> Any:
        answer = b""
        with contextlib.suppress(ConnectionError):
            message = pickle.dumps((request, number))
            socket.send_fds(self._socket, [message], descriptors, socket.MSG_NOSIGNAL)
            if _wait_to_read(self._socket, lambda: not has_ended(self._process)):
                answer = self._socket.recv(_LARGEST_PACKET)
        if not answer:
            raise TemplateDiedError("the process that forks replacements has died")
        if isinstance(value := pickle.loads(answer), OSError):
            raise value
        return value


class Replacement(multiprocessing.process.BaseProcess):
    """A child of the template, which multiprocessing then lists as one of ours."""

    _start_method = "fork"

    def __init__(self, fork: Callable[[], int]) -> None:
        super().__init__()
        self._fork = fork

    def _Popen(self, _: object) -> _Handle:
        self.handle = _Handle(self._fork)
        del self._fork
        return self.handle


class _Handle:
    """What a `Process` asks of its `Popen`."""

    def __init__(self, fork: Callable[[], int]) -> None:
        self._reader, self._writer = multiprocessing.connection.Pipe(duplex=False)
        self.sentinel = self._reader.fileno()
        self.returncode: int | None = None
        self.pid = fork()

    def finish(self, status: int) -> None:
        self.returncode = status
        with self._writer, contextlib.suppress(OSError):
            self._writer.send_bytes(b"")

    def poll(self) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        self._reader.poll(timeout)
        return self.returncode

    def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def close(self) -> None:
        self._reader.close()

    def _signal(self, number: int) -> None:
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def has_ended(process: Any) -> bool:
    """Where `SIGCHLD` is ignored a child leaves no status, and multiprocessing thinks it alive."""
    try:
        if process.exitcode is not None:
            return True
        os.kill(process.pid, 0)
    except PermissionError:
        # It has changed its user.
        return False
    except ProcessLookupError:
        return True
    return False


def forget(process: Any) -> None:
    """Take it out of `active_children()`."""
    vars(multiprocessing.process)["_children"].discard(process)


def _wait_to_read(connection: socket.socket, is_peer_alive: Callable[[], bool]) -> bool:
    readable = select.poll()
    readable.register(connection, select.POLLIN)
    while not readable.poll(PARENT_CHECK_MILLISECONDS):
        if not is_peer_alive():
            return False
    return True


def _serve(control: socket.socket, context: Any, work: _Work) -> None:
    # Signals to the process group are for the program and its workers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with contextlib.suppress(KeyboardInterrupt):
        interrupts.resume()
    claim(control)
    parent, children = os.getppid(), dict[int, Any]()

    def run(connection: socket.socket, slot: int) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        work(connection, slot)

    def fork(slot: int, descriptors: list[int]) -> int | OSError:
        if not descriptors:
            return OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        with socket.socket(fileno=descriptors[0]) as connection:
            process = context.Process(target=run, args=(connection, slot))
            try:
                process.start()
            except OSError as error:
                return error
        children[process.pid] = process
        return int(process.pid)

    def status(pid: int, wait: bool) -> int | None:
        if wait:
            children[pid].join()
        elif not has_ended(children[pid]):
            return None
        forget(process := children.pop(pid))
        return UNKNOWN_STATUS if process.exitcode is None else int(process.exitcode)

    with contextlib.suppress(ConnectionError):
        while _wait_to_read(control, lambda: os.getppid() == parent):
            message, descriptors, *_ = socket.recv_fds(control, _LARGEST_PACKET, 1)
            if not message:
                break
            request, number = pickle.loads(message)
            if request == "stop":
                control.send(pickle.dumps(None))
                return
            is_fork = request == "fork"
            answer = fork(number, descriptors) if is_fork else status(number, request == "wait")
            control.send(pickle.dumps(answer))
    # The program is gone. A normal exit would wait for the workers, which wait for this one.
    os._exit(1)
