"""What the tests' child processes run, and how they are started. Quick to import."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import time
from pathlib import Path

import numpy as np

from treepack import Channel

CAN_FORK = hasattr(os, "fork")
FORK = multiprocessing.get_context("fork") if CAN_FORK else None
CONTEXT = FORK or multiprocessing.get_context("spawn")
# On Windows, `os.kill` ends a process with this code, which `multiprocessing` shows as SIGTERM.
KILL, KILLED = (signal.SIGKILL, -signal.SIGKILL) if CAN_FORK else (0x10000, -signal.SIGTERM)
# Long enough for a loaded machine, and for a spawned Python to start: reaching it is a failure.
LONG = 30 if CAN_FORK else 120
KB, MB = 1 << 10, 1 << 20


class ByValue:
    """Lets a closure reach a process that is spawned."""

    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        import cloudpickle

        return pickle.loads, (cloudpickle.dumps(self.function),)


def start(target, *args, context=CONTEXT):
    if not CAN_FORK and "<" in getattr(target, "__qualname__", ""):
        target = ByValue(target)
    process = context.Process(target=target, args=args)
    process.start()
    return process


def join(*processes, exitcode=0):
    for process in processes:
        process.join(LONG)
    assert [process.exitcode for process in processes] == [exitcode] * len(processes)


def kill(process):
    process.kill()
    join(process, exitcode=KILLED)


def die(*_):
    os.kill(os.getpid(), KILL)


def until(condition):
    deadline = time.monotonic() + LONG
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.001)


def filled(value, size=16 * KB):
    return np.full(size, value, np.uint8)


def private_memory():
    # Depending on earlier tests, malloc may keep tens of megabytes that have been freed.
    ctypes.CDLL(None).malloc_trim(0)
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) * KB for line in lines if line.startswith("Anonymous:"))


def produce(channel, name, count):
    with channel.producer():
        for number in range(count):
            size = 10 if number % 2 else 10_000
            channel.put({"name": name, "number": number, "data": np.full(size, number)})


def produce_at(path, name, count):
    with Channel(path=path) as channel:
        produce(channel, name, count)


def relay(source, sink):
    with sink.producer():
        for tree in source:
            sink.put(tree)


def put(channel, tree):
    channel.put(tree)


def take(channel):
    return channel.get(timeout=LONG)


def fail(channel):
    with channel.producer():
        channel.put("before")
        raise KeyError("no such shard")


def item(shared, key):
    return shared[key]


def send_item(shared, key, channel):
    channel.put(shared[key])


def read_all(shared, channel):
    shared[0]
    before = private_memory()
    total = sum(int(shared[i]["tokens"].sum()) for i in range(len(shared)))
    channel.put((total, private_memory() - before))


def park(pool, value, pipe):
    pipe.send(pool.put({"data": filled(value)}))


class DiesOnArrival:
    """Kills the process that unpickles it, before later arguments are unpickled."""

    def __reduce__(self):
        return die, ()
