"""`Broadcast`: one copy for every subscriber."""

import os
import pickle
import queue
import time

import numpy as np
import pytest

from channel.marks import needs_fork
from channel.workers import KB, LONG, MB, die, filled, join, kill, start, until
from treepack import Blank, Broadcast, Channel, PackError, PeerDiedError, pack


def listen(topic, report):
    report.put([int(tree[0]) for tree in topic.subscribe()])


def test_every_subscriber_gets_every_message(context):
    topic, report = Broadcast(subscribers=3, capacity=64 * KB), Channel()
    children = [start(listen, topic, report, context=context) for _ in range(3)]
    for number in range(200):
        topic.put(filled(number, 1 + number % 3 * 8 * KB))
    topic.shutdown()
    assert [report.get(timeout=LONG) for _ in children] == [list(range(200))] * 3
    join(*children)
    assert topic._handle._usage()["in_use"] == 1


@pytest.mark.parametrize("size", [1, MB])
def test_there_is_one_copy(size):
    topic = Broadcast()
    subscriptions = [topic.subscribe() for _ in range(8)]
    topic.put(filled(1, size))
    first, *others = (it.get() for it in subscriptions)
    assert topic._handle._usage()["in_use"] == 1
    del others
    for number in range(2, 9):
        topic.put(filled(number, size))
        assert [it.get_nowait()[-1] for it in subscriptions] == [number] * 8
    assert (first == 1).all()


def test_a_subscription_starts_with_the_next_message():
    topic = Broadcast()
    topic.put(1)
    late = topic.subscribe()
    with pytest.raises(queue.Empty):
        late.get(timeout=0.01)
    with topic.reserve(Blank(2, "i4")) as array:
        array[:] = 2
    topic.shutdown()
    assert [it.tolist() for it in late] == [[2, 2]]
    with pytest.raises(EOFError):
        topic.put(3)


def test_the_latest_never_holds_the_sender_back():
    topic = Broadcast(capacity=1)
    topic.put(filled(1))
    newest = topic.subscribe(latest=True)
    assert newest.get_nowait()[0] == 1
    with pytest.raises(queue.Empty):
        newest.get_nowait()
    for number in range(99):
        topic.put(filled(number), block=False)
    assert newest.get()[0] == 98 and topic._handle._usage()["committed"] < 100 * KB


def stall(topic, ready):
    subscription = topic.subscribe()
    ready.put(None)
    time.sleep(LONG)
    subscription.close()


def test_the_slowest_sets_the_pace_until_it_closes_or_dies():
    topic, ready = Broadcast(capacity=KB), Channel()
    slow, child = topic.subscribe(), start(stall, topic, ready)
    ready.get(timeout=LONG)
    topic.put(filled(1))
    for leave in slow.close, lambda: kill(child):
        with pytest.raises(queue.Full):
            topic.put(filled(2), timeout=0.05)
        leave()
    topic.put(filled(2), timeout=LONG)


def test_the_first_message_waits_for_its_subscribers(context):
    topic = Broadcast(subscribers=1)
    with pytest.raises(queue.Full):
        topic.put(1, timeout=0.01)
    start(die, topic, context=context)
    with pytest.raises(PeerDiedError, match="before it subscribed"):
        topic.put(1)


def send_and_die(topic):
    topic.put("last words")
    die()


def test_each_subscription_hears_of_the_sender_s_death():
    topic = Broadcast()
    subscriptions = topic.subscribe(), topic.subscribe(latest=True)
    child = start(send_and_die, topic)
    for subscription in subscriptions:
        assert subscription.get(timeout=LONG) == "last words"
        with pytest.raises(PeerDiedError) as caught:
            subscription.get(timeout=LONG)
        assert caught.value.pid == child.pid


def use_inherited(topic, subscription, kept, go):
    with pytest.raises(ValueError, match="forked child must make its own"):
        subscription.get_nowait()
    subscription.close()
    go.get(timeout=LONG)
    assert (kept == 1).all()


@needs_fork
def test_a_forked_child_keeps_arrays_but_not_the_subscription():
    topic, go = Broadcast(), Channel()
    subscription, behind = topic.subscribe(), topic.subscribe()
    topic.put(filled(1, MB))
    child = start(use_inherited, topic, subscription, subscription.get(), go)
    behind.close()
    for _ in range(9):
        topic.put(filled(2, MB))
        assert subscription.get()[0] == 2
    go.put(None)
    join(child)


def test_a_path(tmp_path):
    with Broadcast(path=tmp_path / "a") as topic, Broadcast(path=tmp_path / "a") as other:
        with other.subscribe() as subscription:
            topic.put(1)
            assert subscription.get() == 1
        with pytest.raises(ValueError, match="that of a Broadcast"):
            Channel(path=tmp_path / "a")
    assert not (tmp_path / "a").exists()
    # Windows keeps the file under another name for as long as it is mapped.
    del topic, other, subscription
    until(lambda: not os.listdir(tmp_path))


def test_misuse():
    topic = Broadcast(max_bytes=MB, allow_pickle=True)
    subscription = topic.subscribe()
    topic.put(len)
    assert subscription.get() is len
    with pytest.raises(MemoryError, match="max_bytes"):
        topic.put(np.zeros(MB))
    with pytest.raises(TypeError, match="send the Broadcast"):
        pickle.dumps(subscription)
    subscription.close(), topic.close()
    for call in subscription.get, topic.subscribe, lambda: topic.put(1):
        with pytest.raises(ValueError, match="closed"):
            call()
    with pytest.raises(ValueError, match="subscribers"):
        Broadcast(subscribers=0)


def test_settings_that_cannot_be_meant():
    for make in Channel, Broadcast:
        with pytest.raises(TypeError, match="allow_pickle"):
            make(allow_pickle="false")
    with pytest.raises(ValueError, match="subscribers must be from 1 to 699"):
        Broadcast(subscribers=700)
    with pytest.raises(PackError, match="send the Broadcast"):
        pack(Broadcast().subscribe())


@needs_fork
def test_subscriptions_take_no_room_in_forked_children():
    topic, go = Broadcast(), Channel()
    subscriptions = [topic.subscribe() for _ in range(30)]
    topic.put(filled(1, MB))
    kept = [it.get() for it in subscriptions]

    def child():
        go.get(timeout=LONG)
        assert all((array == 1).all() for array in kept)
        assert topic.subscribe(latest=True).get()[0] == 2

    children = [start(child) for _ in range(24)]
    kept.clear()
    for _ in range(3):
        topic.put(filled(2, MB))
        assert [it.get()[0] for it in subscriptions] == [2] * 30
    for _ in children:
        go.put(None)
    join(*children)
    assert topic._handle._usage()["in_use"] == 1
