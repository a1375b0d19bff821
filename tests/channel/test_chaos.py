"""SIGKILL at random moments. TREEPACK_KILLS and TREEPACK_SEED make a longer or different run."""

import collections
import contextlib
import itertools
import mmap
import os
import random
import time

import numpy as np
import pytest

from channel.workers import KB, MB, join, kill, real_memory, start, until
from treepack import Channel, PeerDiedError

KILLS = int(os.environ.get("TREEPACK_KILLS", 100))
SEED = int(os.environ.get("TREEPACK_SEED", 0))
LANES = 3
MOST_MESSAGES = 1 << 26
MAX_BYTES = 16 * MB
# Mostly small, so that much of the time goes in the lock.
SIZES = [1] * 40 + [100] * 10 + [600, 600, 600, 3 * KB, 3 * KB, 40 * KB]
TRIED, SENT = 1, 2


def shared_array(shape, dtype):
    return np.ndarray(shape, dtype, mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize))


class Ledger:
    """What happened to each message, in memory that outlives the process that wrote it.

    A lane is one producer and its replacements, which number their messages on from it.
    """

    def __init__(self):
        self.next = shared_array(LANES, np.int64)
        self.progress = shared_array(1, np.int64)
        self.stop = shared_array(1, np.bool_)
        self.sent = shared_array((LANES, MOST_MESSAGES), np.uint8)
        self.received = shared_array((LANES, MOST_MESSAGES), np.uint8)


def produce(channel, ledger, lane, seed):
    rng = random.Random(seed)
    with channel.producer():
        for number in itertools.count(int(ledger.next[lane])):
            if ledger.stop[0]:
                return
            ledger.next[lane] = number + 1
            ledger.sent[lane, number] = TRIED
            with contextlib.suppress(PeerDiedError):
                channel.put((lane, number, np.full(rng.choice(SIZES), number * LANES + lane)))
                ledger.sent[lane, number] = SENT


def consume(channel, ledger):
    last, kept = [-1] * LANES, collections.deque(maxlen=20)
    while True:
        with contextlib.suppress(PeerDiedError):
            for message in channel:
                lane, number, _ = message
                ledger.received[lane, number] += 1
                ledger.progress[0] += 1
                assert number > last[lane], "out of order"
                last[lane] = number
                kept.append(message)
                for lane, number, data in message, kept[0]:
                    expected = (number * LANES + lane).to_bytes(8, "little") * len(data)
                    assert data.tobytes() == expected, "torn, or overwritten while held"
            return


@pytest.mark.timeout(120 + KILLS // 5)
def test_killing_producers_and_consumers():
    rng, ledger, files = random.Random(SEED), Ledger(), set(os.listdir("/dev/shm"))
    channel = Channel(capacity=MB, max_bytes=MAX_BYTES)

    def launch(place):
        if place < LANES:
            return start(produce, channel, ledger, place, rng.random())
        return start(consume, channel, ledger)

    processes = [launch(place) for place in range(2 * LANES)]
    consumers_killed = 0
    for _ in range(KILLS):
        time.sleep(rng.uniform(0, 0.01))
        place = rng.randrange(len(processes))
        kill(processes[place])
        consumers_killed += place >= LANES
        processes[place] = launch(place)
        progress = int(ledger.progress[0])
        until(lambda progress=progress: ledger.progress[0] > progress + LANES)

    ledger.stop[0] = True
    join(*processes[:LANES])
    channel.shutdown()
    join(*processes[LANES:])

    count = ledger.next.max()
    sent, received = ledger.sent[:, :count], ledger.received[:, :count]
    lost = np.count_nonzero((sent == SENT) & (received == 0))
    print(f"{KILLS} kills, {consumers_killed} of consumers: {received.sum()} received, {lost} lost")
    assert received.max() == 1, "duplicated"
    assert not received[sent == 0].any(), "invented"
    assert lost <= consumers_killed
    usage = channel._usage()
    assert (usage["in_use"], usage["queued"], usage["peers"]) == (0, 0, 1)
    assert real_memory(channel) <= usage["committed"] + MB <= MAX_BYTES + MB
    assert not [name for name in set(os.listdir("/dev/shm")) - files if "treepack" in name]
