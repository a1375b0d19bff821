"""The stand-in's memory and streams: what is ordered after what, and what races."""

import bisect
import collections
import ctypes
import itertools
import mmap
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
    memory: mmap.mmap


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
        # Of "transfers", "waits", "kernels", "pinned allocations" and "device allocations".
        self.counts = collections.Counter()
        self.events = {}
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
        return getattr(self._thread, "device", 0)

    @device.setter
    def device(self, device):
        self._thread.device = device

    def require(self, condition, fault):
        if not condition:
            self.faults.append(fault)
        return condition

    def allocate(self, size, kind):
        memory = mmap.mmap(-1, size)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        ctypes.memset(start, POISON, size)
        with self._lock:
            bisect.insort(self._allocations, Allocation(start, size, kind, self.device, memory))
        return start

    def free(self, start):
        self.wait_for_all()
        with self._lock:
            del self._allocations[bisect.bisect(self._allocations, (start,))]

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

    def wait_for_all(self):
        with self._lock:
            last = [stream.last for stream in list(self._streams.values())]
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
