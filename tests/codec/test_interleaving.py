"""Code that runs in the middle of a call without being a hook: destructors, threads and forks."""

import contextlib
import gc
import multiprocessing
import sys
import threading
import time

import numpy as np
import pytest

import treepack
from support.memory import MB, linux_only
from treepack import Channel, PackError, pack, register, unpack, view


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="allocating no longer starts a collection")
@pytest.mark.parametrize("rest", [[{1}, {2}] * 20, [2**100] * 40], ids=["sets", "long ints"])
def test_a_destructor_that_resizes_an_array_already_planned(rest):
    class Garbage:
        def __del__(self):
            array.resize(1, refcheck=False)

    array, thresholds = np.ones(MB), gc.get_threshold()
    tree = [array, rest]
    # Only a resize between planning the array and copying it gives this error.
    with pytest.raises(PackError, match="resized"):
        # A full collection also empties the free lists, so packing `rest` has to allocate.
        gc.collect()
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        try:
            gc.set_threshold(1)
            pack(tree)
        finally:
            gc.set_threshold(*thresholds)


def test_a_destination_resized_by_a_hook():
    class Shrinker:
        pass

    buffer = np.zeros(40 * MB, np.uint8)
    register(Shrinker, encode=lambda _: buffer.resize(8, refcheck=False), decode=lambda _: None)
    with pytest.raises(treepack.BufferTooSmallError):
        treepack.pack_into([Shrinker(), np.ones(MB, np.uint8)], buffer)


@linux_only
def test_an_array_resized_while_put_waits():
    def resize_and_make_room():
        array.resize(1, refcheck=False)
        channel.get()

    array, timer = np.ones(MB), threading.Timer(0.2, resize_and_make_room)
    with Channel(capacity=1) as channel:
        channel.put("first")
        # No hook runs, so only the wait can make the plan stale.
        timer.start()
        with pytest.raises(PackError, match="resized"):
            channel.put([array])
        timer.join()
        assert channel.qsize() == 0


def test_looking_for_a_cycle_calls_no_metaclass():
    class Meddler(type):
        def __getattribute__(cls, name):
            if name == "__module__" and encoded:
                numbers.clear()
            return super().__getattribute__(name)

    class Holder(metaclass=Meddler):
        pass

    def encode(_):
        encoded.append(True)
        return {"twice": [numbers, numbers]}

    encoded, numbers = [], [0.5] * 600_000
    register(Holder, encode=encode, decode=dict)
    frame = pack(Holder())
    encoded.clear()
    assert unpack(frame) == {"twice": [[0.5] * 600_000] * 2}


@contextlib.contextmanager
def watching_the_collector():
    """Yields a set of what `gc.isenabled` has said on another thread."""
    seen, done, interval = {True}, threading.Event(), sys.getswitchinterval()

    def watch():
        while not done.is_set():
            seen.add(gc.isenabled())

    thread = threading.Thread(target=watch)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)


def test_no_thread_sees_the_collector_paused_for_a_long_ragged():
    rows = view(pack(list(np.zeros((600_000, 1), "u1"))))
    with watching_the_collector() as seen:
        for _ in range(3):
            rows.to_ragged()
    assert seen == {True}


def cpu_seconds_of_other_threads():
    return time.process_time() - time.thread_time()


def fork_during(work, check):
    """Forks while a thread runs `work`, and asserts that `check` passes in the child.

    Returns whether the fork came in the middle: after some of the work's CPU time, and before at
    least a third of it.
    """
    thread = threading.Thread(target=work)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not check()))
    at_start = cpu_seconds_of_other_threads()
    thread.start()
    while thread.is_alive() and cpu_seconds_of_other_threads() < at_start + 0.005:
        time.sleep(0.0002)
    child.start()
    at_fork = cpu_seconds_of_other_threads()
    thread.join()
    at_end = cpu_seconds_of_other_threads()
    child.join(30)
    child.kill()
    assert child.exitcode == 0, "the child hung or failed"
    return at_end - at_fork > (at_end - at_start) / 3 and at_fork - at_start >= 0.005


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_while_another_thread_inflates_a_view():
    array = np.random.default_rng(0).integers(0, 4, 8 * MB)
    frame = pack([array], compress="zstd")

    def meets_the_race():
        lazy = view(frame)
        return fork_during(lazy.verify, lambda: np.array_equal(lazy[0], array))

    assert any(meets_the_race() for _ in range(20)), "no fork came while blocks were being inflated"
