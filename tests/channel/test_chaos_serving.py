"""SIGKILL at random moments, among those who broadcast, subscribe, write in place and run tasks."""

import collections
import contextlib
import multiprocessing
import os
import random
import signal
import time

import numpy as np
import pytest

from channel.test_chaos import KILLS, SEED, SIZES, shared_array
from channel.test_executor_memory import shared_memory
from channel.workers import LONG, MB, join, kill, start, until
from treepack import Blank, Broadcast, Executor, PeerDiedError

SENDERS, SUBSCRIBERS = 2, 3


def send(topic, numbers, stop, lane, seed):
    """The first lane writes in place."""
    rng = random.Random(seed)
    while not stop[0]:
        numbers[lane] += 1
        number, size = int(numbers[lane]), rng.choice(SIZES)
        if lane == 0:
            with topic.reserve((lane, number, Blank(size, np.int64))) as (_, _, data):
                data[:] = number
        else:
            topic.put((lane, number, np.full(size, number)))


def listen(topic, progress, gaps, place):
    """The first reads only the latest."""
    last, kept = [None] * SENDERS, collections.deque(maxlen=20)
    subscription = topic.subscribe(latest=place == 0)
    while True:
        with contextlib.suppress(PeerDiedError):
            for message in subscription:
                lane, number, _ = message
                if last[lane] is not None:
                    assert number > last[lane], "doubled, or out of order"
                    gaps[place] += number - last[lane] - 1
                last[lane] = number
                kept.append(message)
                for _, number, data in message, kept[0]:
                    assert (data == number).all(), "torn, or overwritten while held"
                progress[place] += 1
            return


@pytest.mark.timeout(120 + KILLS // 5)
def test_killing_senders_and_subscribers():
    rng, topic = random.Random(SEED), Broadcast(capacity=MB // 8, max_bytes=32 * MB)
    numbers, stop = shared_array(SENDERS, np.int64), shared_array(1, np.bool_)
    progress, gaps = shared_array((2, SUBSCRIBERS), np.int64)

    def launch(place):
        if place < SENDERS:
            return start(send, topic, numbers, stop, place, rng.random())
        return start(listen, topic, progress, gaps, place - SENDERS)

    processes, senders_killed = [launch(place) for place in range(SENDERS + SUBSCRIBERS)], 0
    for _ in range(KILLS):
        time.sleep(rng.uniform(0, 0.005))
        place = rng.randrange(len(processes))
        kill(processes[place])
        senders_killed += place < SENDERS
        processes[place], before = launch(place), progress.sum()
        until(lambda before=before: progress.sum() > before + SUBSCRIBERS)

    stop[0] = True
    join(*processes[:SENDERS])
    topic.shutdown()
    join(*processes[SENDERS:])
    print(f"{KILLS} kills, {senders_killed} of senders: {progress.sum()} received, gaps {gaps[1:]}")
    # A sender can die having drawn a number for a message that it never sent.
    assert gaps[1:].max() <= senders_killed and progress.min() > 0
    usage = topic._handle._usage()
    assert (usage["in_use"], usage["queued"], usage["peers"]) == (1, 0, 1)


def task(number, size):
    # Otherwise nearly every kill finds its worker idle.
    time.sleep(number % 3 / 1000)
    return np.full(size, number)


@pytest.mark.timeout(120 + KILLS // 2)
def test_killing_workers():
    rng, futures, outcomes = random.Random(SEED), collections.deque(), collections.Counter()

    def settle():
        number, future = futures.popleft()
        with contextlib.suppress(PeerDiedError):
            assert (future.result(LONG) == number).all()
        outcomes[future.exception() is None] += 1

    shared = shared_memory()
    with Executor(4) as pool:
        killed = set()
        while len(killed) < KILLS:
            for _ in range(30):
                number = len(futures) + outcomes.total()
                futures.append((number, pool.submit(task, number, rng.choice(SIZES))))
            for _ in range(rng.randrange(20)):
                settle()
            time.sleep(rng.uniform(0, 0.002))
            living = [it.pid for it in multiprocessing.active_children() if it.pid not in killed]
            if len(living) > 1:
                killed.add(pid := rng.choice(living))
                os.kill(pid, signal.SIGKILL)
            while len(futures) > 30:
                settle()
        while futures:
            settle()
        until(lambda: shared_memory() - shared < MB)
    print(f"{KILLS} kills: {outcomes[True]} tasks done, {outcomes[False]} failed")
    assert 0 < outcomes[False] <= KILLS < outcomes[True]
