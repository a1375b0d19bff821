"""The stand-in's memory and streams: what is ordered after what, and what races."""

import bisect
import collections
import contextlib
import ctypes
import itertools
import mmap
import os
import threading
from dataclasses import dataclass, field
from typing import NamedTuple

# cudaMemoryType.
PAGEABLE, PINNED, DEVICE = range(3)
LEGACY, PER_THREAD = 1, 2
POISON = 0xA5


class Allocation(NamedTuple):
    start: int
    size: int
    kind: int
    device: int
    # None if it is the program's own, and was registered.
    memory: mmap.mmap | None


class Access(NamedTuple):
    start: int
    stop: int
    writes: bool


@dataclass(eq=False)
class Stream:
    device: int
    # Whether it takes turns with its device's legacy stream.
    blocking: bool
    last: "Work | None" = None


@dataclass(eq=False)
class Work:
    """`run` does it and returns its accesses. `clock` has the latest work of each stream, by
    number, that is sure to come first."""

    name: str
    stream: Stream
    run: object
    after: list
    clock: dict
    done: bool = False
    lock: threading.RLock = field(default_factory=threading.RLock)


class Machine:
    def __init__(self, devices):
        self.devices = devices
        # What a GPU would answer with an error, or with wrong bytes now and then.
        self.faults = []
        # Of "transfers", "waits", "kernels", "registrations" and "device allocations".
        self.counts = collections.Counter()
        self.events = {}
        # The devices that have a context, each of which takes hundreds of megabytes there.
        self.contexts = set()
        # The handles of the streams whose work goes into a graph.
        self.capturing = set()
        self.pid = os.getpid()
        self.handles = itertools.count(0x100, 0x10)
        self._lock = threading.RLock()
        self._thread = threading.local()
        self._allocations = []
        self._streams = {}
        self._numbers = itertools.count(1)
        self._host_clock = {}
        self._history = []

    @property
    def device(self):
        """That of the thread's context, or else the last that the runtime was told."""
        return getattr(self._thread, "chosen", 0) if self.context is None else self.context

    @device.setter
    def device(self, device):
        self._thread.chosen = self.context = device
        self.contexts.add(device)

    @property
    def context(self):
        return getattr(self._thread, "context", None)

    @context.setter
    def context(self, device):
        self._thread.context = device

    def need_context(self):
        """Almost every call of the runtime makes one if the thread has none."""
        self.context = self.device
        self.contexts.add(self.device)

    @contextlib.contextmanager
    def visiting(self, device):
        """As torch switches devices: the way back makes no context."""
        before = vars(self._thread).copy()
        self.device = device
        try:
            yield
        finally:
            vars(self._thread).clear()
            vars(self._thread).update(before)

    def require(self, condition, fault):
        if not condition:
            self.faults.append(fault)
        return condition

    def register(self, start, size):
        """Returns false if any of the range is registered already."""
        self.need_context()
        with self._lock:
            if self.overlapping(start, size):
                return False
            bisect.insort(self._allocations, Allocation(start, size, PINNED, self.device, None))
        return True

    def overlapping(self, start, size):
        with self._lock:
            first = max(0, bisect.bisect(self._allocations, (start + 1,)) - 1)
            near = self._allocations[first : bisect.bisect(self._allocations, (start + size,))]
        return [each for each in near if start < each.start + each.size]

    def allocate(self, size, kind):
        self.need_context()
        # With a gap after it, so that an access just beyond is not in a neighbour.
        memory = mmap.mmap(-1, size + 4096)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        ctypes.memset(start, POISON, size)
        with self._lock:
            bisect.insort(self._allocations, Allocation(start, size, kind, self.device, memory))
        return start

    def free(self, start):
        self.need_context()
        self.wait_for_all()
        with self._lock:
            freed = self._allocations.pop(bisect.bisect(self._allocations, (start,)))
        self.require(freed.start == start, "memory was freed that was never allocated")

    def find(self, address):
        """The allocation that holds `address`, or None for pageable memory."""
        with self._lock:
            index = bisect.bisect(self._allocations, (address + 1,)) - 1
            found = self._allocations[index] if index >= 0 else None
        return found if found and address < found.start + found.size else None

    def ranges(self, kind, device=None):
        """(start, size) of the allocations of one kind, in order."""
        with self._lock:
            chosen = [each for each in self._allocations if each.kind == kind]
        return [(each.start, each.size) for each in chosen if device in (None, each.device)]

    def new_stream(self, blocking):
        self.need_context()
        handle = next(self.handles)
        with self._lock:
            self._streams[handle] = Stream(self.device, blocking)
        return handle

    def stream(self, handle):
        with self._lock:
            if handle > PER_THREAD:
                return self._streams[handle]
            owner = threading.get_ident() if handle == PER_THREAD else None
            return self._streams.setdefault((self.device, owner), Stream(self.device, True))

    def queue(self, name, handle, run=None, after=None):
        self.need_context()
        self.require(handle not in self.capturing, f"{name} went into a graph, and did not run")
        with self._lock:
            stream, legacy = self.stream(handle), self.stream(LEGACY)
            self.require(stream.device == self.device, f"{name} on another device's stream")
            earlier = [stream.last, after]
            if stream is legacy:
                peers = list(self._streams.values())
                earlier += [s.last for s in peers if s.blocking and s.device == stream.device]
            elif stream.blocking:
                earlier.append(legacy.last)
            earlier = [work for work in earlier if work and not work.done]
            clock = _latest(self._host_clock, *(work.clock for work in earlier))
            clock[stream] = next(self._numbers)
            stream.last = Work(name, stream, run, earlier, clock)
            return stream.last

    def wait(self, work):
        """Run `work` and all that it must follow, and nothing else."""
        pending = [work] if work else []
        while pending:
            if earlier := [each for each in pending[-1].after if not each.done]:
                pending += earlier
            else:
                self._run(pending.pop())

    def wait_for_all(self, device=None):
        with self._lock:
            last = [it.last for it in list(self._streams.values()) if device in (None, it.device)]
        for work in last:
            self.wait(work)

    def _run(self, work):
        with work.lock:
            if work.done:
                return
            accesses = work.run() if work.run else ()
            with self._lock:
                self._check_for_races(work, accesses)
                self._host_clock = _latest(self._host_clock, work.clock)
                work.done, work.after, work.run = True, [], None
                if all(not each.last or each.last.done for each in list(self._streams.values())):
                    self._history.clear()

    def _check_for_races(self, work, accesses):
        """One lazy schedule hides a race that it happens to get right, so look at the order too."""
        if not accesses:
            return
        for stream, past in self._history:
            for number, name, others in reversed(past):
                if work.clock.get(stream, 0) >= number:
                    break
                self.require(not _conflict(accesses, others), f"{work.name} races with {name}")
        if not self._history or self._history[-1][0] is not work.stream:
            self._history.append((work.stream, []))
        self._history[-1][1].append((work.clock[work.stream], work.name, accesses))


def _latest(*clocks):
    merged = {}
    for clock in clocks:
        for stream, number in clock.items():
            merged[stream] = max(number, merged.get(stream, 0))
    return merged


def _conflict(these, those):
    return any(
        (this.writes or that.writes) and this.start < that.stop and that.start < this.stop
        for this, that in itertools.product(these, those)
    )
