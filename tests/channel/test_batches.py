"""`get_many` and `aget_many`."""

import asyncio
import queue
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest

from channel.workers import KB, join, produce, start
from treepack import Broadcast, Channel, ProducerError, UnpackError


@pytest.fixture(params=["get_many", "aget_many"])
def get_many(request):
    if request.param == "get_many":
        return Channel.get_many
    return lambda *args, **options: asyncio.run(Channel.aget_many(*args, **options))


def holding(*messages):
    channel = Channel()
    for message in messages:
        channel.put(message, allow_pickle=True)
    return channel


def test_it_takes_what_is_ready_up_to_the_limit(get_many):
    channel = holding(*range(7))
    assert [get_many(channel, limit) for limit in (1, 4, 10**30)] == [[0], [1, 2, 3, 4], [5, 6]]
    with pytest.raises(queue.Empty):
        get_many(channel, 3, 0.01)


def test_a_stream_from_another_process(get_many):
    channel, numbers = Channel(producers=1, capacity=400 * KB), []
    child = start(produce, channel, "a", 500)
    with pytest.raises(EOFError):
        while True:
            numbers += [message["number"] for message in get_many(channel, 16)]
    assert numbers == list(range(500))
    join(child)


def test_every_message_follows_the_options(get_many):
    batch = get_many(holding(np.ones(3), np.ones(4)), 2, copy=True)
    assert [array.flags.owndata for array in batch] == [True, True]


@pytest.mark.parametrize(("limit", "error"), [(0, ValueError), (1.5, TypeError), (None, TypeError)])
def test_a_bad_limit_takes_nothing(get_many, limit, error):
    channel = holding(1)
    with pytest.raises(error):
        get_many(channel, limit)
    assert channel.get() == 1


class Pickled(Fraction):
    pass


NEXT_CALLS = {
    "get": Channel.get,
    "next": next,
    "get_many": lambda channel: channel.get_many(5),
    "aget": lambda channel: asyncio.run(channel.aget()),
    "check": Channel.check,
}


@pytest.mark.parametrize("call", NEXT_CALLS)
def test_a_message_that_does_not_unpack_costs_no_other(get_many, call):
    channel = holding(1, 2, Pickled(3), 4)
    assert get_many(channel, 5) == [1, 2]
    with pytest.raises(UnpackError, match="allow_pickle"):
        NEXT_CALLS[call](channel)
    assert get_many(channel, 5) == [4]


def test_any_thread_hears_of_a_message_that_does_not_unpack():
    channel = holding(1, Pickled(2))
    with ThreadPoolExecutor(1) as other:
        assert other.submit(channel.get_many, 5).result() == [1]
    with pytest.raises(UnpackError, match="allow_pickle"):
        channel.get_many(5, 0)


def test_each_thread_hears_of_a_failure_once_and_in_its_place():
    channel = holding(1)
    with pytest.raises(OSError, match="disk gone"), channel.producer():
        raise OSError("disk gone")
    channel.put(2)
    assert channel.get_many(5) == [1]
    with ThreadPoolExecutor(1) as other:
        assert isinstance(other.submit(channel.get).exception(), ProducerError)
        assert other.submit(channel.get).result() == 2
    with pytest.raises(ProducerError, match="disk gone"):
        channel.get_many(5)
    with pytest.raises(queue.Empty):
        channel.get_many(5, 0)


def test_a_cancelled_call_takes_nothing():
    async def main():
        waiter = asyncio.create_task(channel.aget_many(5))
        await asyncio.sleep(0.01)
        channel.put(1)
        waiter.cancel()
        await asyncio.wait([waiter])
        return waiter.cancelled(), await channel.aget_many(5)

    channel = Channel()
    assert asyncio.run(main()) == (True, [1])


def test_a_subscription_receives_in_every_way_that_a_channel_does():
    topic = Broadcast()
    subscription, latest = topic.subscribe(), topic.subscribe(latest=True)
    for message in 0, 1, "two", 3, 4, 5:
        topic.put_nowait(message)
    topic.shutdown()
    assert subscription.get_many(9, type=int) == [0, 1]
    with pytest.raises(UnpackError, match="expected int"):
        subscription.get()
    assert asyncio.run(subscription.aget_many(1)) == [3]
    floats = subscription.iter(type=float)
    assert repr([next(floats), asyncio.run(anext(aiter(floats))), *floats]) == "[4.0, 5.0]"
    assert latest.get_many(9) == [5]


def test_a_bad_message_that_ended_a_batch_is_counted_until_it_is_raised():
    channel = holding(1, "bad")
    assert (channel.get_many(9, type=int), channel.qsize(), channel.empty()) == ([1], 1, False)
    with pytest.raises(UnpackError, match="expected int"):
        channel.get_nowait()
    assert channel.empty()


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cuda:+1", "CUDA", 0])
def test_a_misspelled_device_loses_no_message(device):
    channel = holding("kept")
    with pytest.raises(ValueError, match='device must be "cpu", "cuda", "cuda:N" or "source"'):
        channel.get(device=device)
    assert channel.get() == "kept"
