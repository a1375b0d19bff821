"""Releasing memory once the device is done with it, without making the caller wait."""

from __future__ import annotations

import atexit
import functools
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from treepack import _native
from treepack._arrays.cuda import DriverError, NamedStream


class Reaper:
    """A thread that runs, in order, functions which wait for the device."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._reset()
        # CUDA must not shut down, nor Python free the memory, while a copy is under way.
        atexit.register(self.drain)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._is_running, self._lock = False, threading.RLock()

    def start(self) -> bool:
        """Returns false if no thread can be started, as when Python is shutting down."""
        with self._lock, suppress(RuntimeError):
            if not self._is_running:
                threading.Thread(target=self._run, name=self._name, daemon=True).start()
                self._is_running = True
        return self._is_running

    def put(self, job: Callable[[], object]) -> None:
        """Call `start` first. This takes no lock, so a destructor may call it."""
        self._jobs.put(job)

    def drain(self) -> None:
        """Wait for the jobs that have been put."""
        if self._is_running:
            done = threading.Event()
            self.put(done.set)
            done.wait()

    def _run(self) -> None:
        while True:
            try:
                self._jobs.get()()
            except DriverError:
                # A failure of the device stays, and the program's next CUDA call reports it.
                pass
            except Exception:
                # The thread must go on, or `drain` would wait for ever.
                sys.excepthook(*sys.exc_info())


RETURNED_LOANS = Reaper("treepack-free")
# Loans that ended while their stream was being captured, when no event can be recorded on it.
_overdue: list[tuple[object, int, _native.Stream, NamedStream]] = []
# The size of each loan that has ended, by the event that frees its memory, oldest first.
_unfreed: dict[_native.Event, int] = {}
# An upload waits while they total more than this, and more than twice its own size.
MAX_UNFREED = 256 << 20


class Loan:
    """Keeps `memory` from its allocator until `stream` is done with it, as `record_stream` does.

    `RETURNED_LOANS` must have started.
    """

    def __init__(self, memory: object, size: int, device: int, stream: NamedStream) -> None:
        # Not `__del__`: if the loan were garbage in a cycle, the stream's own could run first.
        terms = memory, size, _native.cuda_driver().stream(device, stream.handle), stream
        weakref.finalize(self, _end_loan, *terms).atexit = False
        for _ in range(len(_overdue)):
            with suppress(IndexError):
                _end_loan(*_overdue.pop(0))


def wait_for_room(size: int) -> None:
    """Call this before lending `size` bytes.

    A host that runs ahead of its stream would otherwise fill the device with dropped batches.
    """
    unfreed = _unfreed.copy()
    excess = sum(unfreed.values()) - max(MAX_UNFREED, 2 * size)
    for done, freed in unfreed.items():
        if excess <= 0:
            break
        done.wait()
        excess -= freed


def _end_loan(memory: object, size: int, stream: _native.Stream, named: NamedStream) -> None:
    # The driver fails in a forked child, and once the device has. No work can run then.
    with suppress(DriverError):
        if stream.is_capturing():
            _overdue.append((memory, size, stream, named))
        elif not stream.is_idle():
            _unfreed[done := stream.record(True)] = size
            RETURNED_LOANS.put(functools.partial(_hold_until, done, memory))


def _hold_until(done: _native.Event, memory: object) -> None:
    try:
        done.wait()
    finally:
        del _unfreed[done]
