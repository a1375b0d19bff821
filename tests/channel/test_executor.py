"""`Executor`: the interface of `ProcessPoolExecutor`, with workers that may die."""

import asyncio
import concurrent.futures
import dataclasses
import functools
import gc
import itertools
import multiprocessing
import operator
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import psutil
import pytest

from channel.workers import LONG, descriptors, die, until
from treepack import Executor, PackError, PeerDiedError, UnpackError

greeting = None


def greet(word):
    global greeting
    greeting = word


def greeted():
    return greeting


def test_calls(context):
    with Executor(2, context, greet, ["hello"]) as pool:
        assert pool.submit(greeted).result() == "hello"
        assert pool.submit(int, "11", base=2).result() == 3
        image = pool.submit(functools.partial(np.add, np.ones(9999)), 1).result()
        assert image.flags.writeable and image.flags.owndata and (image == 2).all()
        assert pool.submit(operator.pos, 1).result() == 1
    assert not multiprocessing.active_children()
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(print)


@pytest.mark.parametrize("options", [{}, {"chunksize": 7}, {"buffersize": 2, "chunksize": 3}])
def test_map(options):
    with Executor(2) as pool:
        assert list(pool.map(pow, range(50), [2] * 99, **options)) == [n * n for n in range(50)]


def test_map_reads_only_as_far_ahead_as_its_buffer():
    with Executor(2) as pool:
        assert next(pool.map(abs, numbers := itertools.count(), buffersize=3)) == 0
        assert next(numbers) == 4
        with pytest.raises(TimeoutError):
            next(pool.map(time.sleep, [0.3], timeout=0.01))


def test_no_task_waits_while_a_worker_is_idle():
    with Executor(2) as pool:
        slow = pool.submit(time.sleep, 1)
        assert sum(pool.map(abs, range(20))) == 190 and not slow.done()


class Unloadable:
    def __reduce__(self):
        return int, ("x",)


def raise_unpicklable():
    raise ValueError(threading.Lock())


def test_a_failure_is_its_own_task_s_alone():
    with Executor(1) as pool:
        error = pool.submit(operator.truediv, 1, 0).exception()
        assert type(error) is ZeroDivisionError and "Traceback" in str(error.__cause__)
        calls = [
            (SystemExit, sys.exit, 3),
            (PackError, id, threading.Lock()),
            (PackError, threading.Lock),
            (PackError, raise_unpicklable),
            (UnpackError, id, Unloadable()),
            (UnpackError, Unloadable),
            (TypeError, b"text"),
            (Exception, lambda: 0),
        ]
        for expected, *call in calls:
            assert isinstance(pool.submit(*call).exception(LONG), expected)
        assert pool.submit(abs, -1).result() == 1


@pytest.mark.parametrize("death", [(die,), (os._exit, 0)], ids=["killed", "exits"])
def test_a_dead_worker_fails_one_task_and_is_replaced(context, death):
    with Executor(1, context, greet, ["again"]) as pool:
        pid, dead, after = pool.submit(os.getpid), pool.submit(*death), pool.submit(greeted)
        error = dead.exception(LONG)
        assert type(error) is PeerDiedError and error.pid == pid.result()
        assert after.result(LONG) == "again"


def test_a_worker_that_dies_idle_fails_nothing():
    with Executor(1) as pool:
        os.kill(pid := pool.submit(os.getpid).result(), signal.SIGKILL)
        until(lambda: not is_running(pid))
        assert pool.submit(os.getpid).result(LONG) != pid


@pytest.mark.parametrize("setup", [(int, ["x"]), (os._exit, [1]), (die, [])])
def test_workers_that_cannot_start_break_the_pool(setup):
    with Executor(2, None, *setup) as pool:
        with pytest.raises(BrokenProcessPool, match="cannot be started"):
            pool.submit(print).result(LONG)
        with pytest.raises(BrokenProcessPool):
            pool.submit(print)


def test_cancelling():
    pool = Executor(1)
    futures = [pool.submit(time.sleep, 0.1) for _ in range(9)]
    until(futures[0].running)
    pool.shutdown(cancel_futures=True)
    assert not concurrent.futures.wait(futures, LONG).not_done
    assert futures[0].result() is None and futures[-1].cancelled()


def test_under_asyncio():
    async def main():
        return await asyncio.get_running_loop().run_in_executor(pool, abs, -2)

    with Executor(1) as pool:
        assert asyncio.run(main()) == 2


def test_a_pool_that_is_dropped_finishes_and_leaves_nothing():
    gc.collect()
    before = threading.active_count(), descriptors()
    assert Executor(2).submit(abs, -1).result(LONG) == 1
    until(lambda: gc.collect() >= 0 and (threading.active_count(), descriptors()) <= before)
    assert not multiprocessing.active_children()


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


PROGRAM = """
import multiprocessing, os, sys, time, treepack
pool = treepack.Executor(2, multiprocessing.get_context(sys.argv[1]))
print(pool.submit(os.getpid).result(), flush=True)
pool.submit(time.sleep, float(sys.argv[2]))
pool.submit(print, "done", flush=True)
"""


def test_a_program_ends_once_its_tasks_are_done(context):
    command = [sys.executable, "-c", PROGRAM, context.get_start_method(), "0.2"]
    outcome = subprocess.run(command, capture_output=True, text=True, timeout=LONG)
    assert (outcome.returncode, outcome.stderr, outcome.stdout.split()[1]) == (0, "", "done")


def test_workers_end_with_the_parent(context):
    command = [sys.executable, "-c", PROGRAM, context.get_start_method(), "999"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        pids = [int(parent.stdout.readline())]
        pids += (child.pid for child in psutil.Process(parent.pid).children(recursive=True))
        parent.kill()
    until(lambda: not any(map(is_running, pids)))


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    arrives_as_text: bool

    def __reduce__(self):
        return (str if self.arrives_as_text else FrozenError), (False,)


def raise_frozen(arrives_as_text):
    raise FrozenError(arrives_as_text)


def test_an_odd_exception_fails_its_own_task_alone():
    with Executor(1) as pool:
        assert type(pool.submit(raise_frozen, False).exception()) is FrozenError
        assert "arrived as a str" in str(pool.submit(raise_frozen, True).exception())
        assert pool.submit(abs, -1).result() == 1
