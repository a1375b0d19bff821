"""Broadcast, writing in place, asyncio and the executor, beside their peers."""

import asyncio
import ctypes
import functools
import os
import queue
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import zmq
import zmq.asyncio

from benchmarks.peers import peers_for
from benchmarks.test_channel import running
from benchmarks.workloads import build
from treepack import Blank, Broadcast, Channel, Executor

SHAPE, SUBSCRIBERS = (1080, 1920, 3), 8
IMAGE = np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8)


def test_broadcast(race, tmp_path):
    """Until every subscriber has had each of a few images, and read one byte of it."""
    burst, address = 4, f"ipc://{tmp_path}/topic"
    topic, done = Broadcast(subscribers=SUBSCRIBERS), Channel()
    channels = [Channel() for _ in range(SUBSCRIBERS)]

    def listen(get):
        while True:
            for _ in range(burst):
                assert get()[-1, -1, -1] == IMAGE[-1, -1, -1]
            done.put(None)

    def listen_to_zmq():
        socket = zmq.Context().socket(zmq.SUB)
        socket.connect(address)
        socket.subscribe(b"")
        listen(lambda: np.frombuffer(socket.recv(copy=False), np.uint8).reshape(SHAPE))

    def send(put):
        for _ in range(burst):
            put(IMAGE)
        for _ in range(SUBSCRIBERS):
            done.get()

    listeners = [lambda: listen(topic.subscribe().get)] * SUBSCRIBERS
    listeners += [functools.partial(listen, channel.get) for channel in channels]
    listeners += [listen_to_zmq] * SUBSCRIBERS
    with running(*listeners), zmq.Context() as context, context.socket(zmq.XPUB) as socket:
        socket.setsockopt(zmq.XPUB_VERBOSE, 1)
        socket.bind(address)
        for _ in range(SUBSCRIBERS):
            socket.recv()
        puts = {
            "Broadcast": topic.put,
            "eight Channels": lambda image: [channel.put(image) for channel in channels],
            "pyzmq PUB/SUB": functools.partial(socket.send, copy=False),
        }
        seconds = race.time(
            {name: functools.partial(send, put) for name, put in puts.items()}, items=burst
        )
    for peer, must in ("eight Channels", 5), ("pyzmq PUB/SUB", 10):
        race.compare({name: seconds[name] for name in ("Broadcast", peer)}, must=must)


def in_place_treepack(there, back):
    def send(byte):
        with there.reserve(Blank(SHAPE, np.uint8)) as image:
            image[0, 0, 0] = byte

    return send, back.get


def in_place_iceoryx2(there, back):
    """It waits by polling, its fastest way."""
    import iceoryx2 as iox2

    iox2.set_log_level(iox2.LogLevel.Error)
    node = iox2.NodeBuilder.new().create(iox2.ServiceType.Ipc)
    services = [
        node.service_builder(iox2.ServiceName.new(name))
        .publish_subscribe(iox2.Slice[ctypes.c_uint8])
        .open_or_create()
        for name in (there, back)
    ]
    publisher = services[0].publisher_builder().initial_max_slice_len(IMAGE.size).create()
    subscriber, array_type = services[1].subscriber_builder().create(), ctypes.c_uint8 * IMAGE.size
    kept = [node, None]

    def as_array(sample):
        return np.ndarray(SHAPE, np.uint8, array_type.from_address(sample.payload_ptr))

    def send(byte):
        sample = publisher.loan_slice_uninit(IMAGE.size)
        as_array(sample)[0, 0, 0] = byte
        sample.assume_init().send()

    def receive():
        kept[1] = None
        while kept[1] is None:
            kept[1] = subscriber.receive()
        return as_array(kept[1])

    return send, receive


def test_reserve_there_and_back(race):
    """Each side loans a 6 MB image as an array, writes one byte of it, and sends it."""

    def seconds(make, there, back):
        ready, result = Channel(), Channel()

        def echo():
            send, receive = make(back, there)
            ready.put(None)
            while True:
                send(receive()[0, 0, 0])

        def drive():
            send, receive = make(there, back)
            ready.get()
            for count in 500, 5000:
                start = time.perf_counter()
                for _ in range(count):
                    send(7)
                    assert receive()[0, 0, 0] == 7
            result.put((time.perf_counter() - start) / count)
            time.sleep(60)

        with running(echo, drive):
            return result.get(timeout=60)

    turns = {"treepack": [], "iceoryx2": []}
    for turn in range(5):
        names = (f"treepack-bench/{os.getpid()}/{turn}/{way}" for way in "ab")
        turns["treepack"].append(seconds(in_place_treepack, Channel(), Channel()))
        turns["iceoryx2"].append(seconds(in_place_iceoryx2, *names))
    clean_up_iceoryx2()
    race.compare({name: np.median(times) for name, times in turns.items()}, must=1)


def clean_up_iceoryx2():
    """A new node removes what the killed ones have left."""
    import iceoryx2 as iox2

    iox2.set_log_level(iox2.LogLevel.Error)
    iox2.NodeBuilder.new().create(iox2.ServiceType.Ipc)


def test_asyncio_there_and_back(race, tmp_path):
    tree, address, trips = build("message"), f"ipc://{tmp_path}/pair", 100
    there, back, codec = Channel(), Channel(), peers_for("message")["msgspec"]

    def over_zmq(socket):
        async def get():
            return codec.unpack(await socket.recv())

        return lambda tree: socket.send(codec.pack(tree)), get

    async def echo(put, get):
        while True:
            await put(await get())

    async def echo_over_zmq():
        socket = zmq.asyncio.Context().socket(zmq.PAIR)
        socket.connect(address)
        await echo(*over_zmq(socket))

    async def drive(put, get):
        for _ in range(trips):
            await put(tree)
            await get()

    echoes = lambda: asyncio.run(echo(back.aput, there.aget)), lambda: asyncio.run(echo_over_zmq())
    with (
        running(*echoes),
        asyncio.Runner() as runner,
        zmq.asyncio.Context() as context,
        context.socket(zmq.PAIR) as socket,
    ):
        socket.bind(address)
        links = {"treepack": (there.aput, back.aget), "zmq.asyncio, msgspec": over_zmq(socket)}
        calls = {name: lambda link=link: runner.run(drive(*link)) for name, link in links.items()}
        race(calls, must=3, items=trips)


def image(_):
    return IMAGE


@pytest.mark.parametrize(
    ("task", "count", "must"), [(image, 16, 5), (abs, 1000, 3)], ids=["6 MB", "tiny"]
)
def test_executor(race, task, count, must):
    def run(pool):
        assert sum(1 for _ in pool.map(task, range(count))) == count

    with Executor(2) as ours, ProcessPoolExecutor(2) as theirs:
        pools = {"treepack": ours, "ProcessPoolExecutor": theirs}
        race(
            {name: functools.partial(run, pool) for name, pool in pools.items()},
            must=must,
            items=count,
            rounds=9,
        )


def test_idle_waits(race):
    channel, subscription = Channel(), Broadcast().subscribe()
    waits = {
        "aget": lambda: asyncio.run(channel.aget(3)),
        "subscriber": lambda: subscription.get(timeout=3),
    }
    for name, wait in waits.items():
        start = time.process_time()
        with pytest.raises(queue.Empty):
            wait()
        race.figure(
            f"an idle {name}", 100 * (time.process_time() - start) / 3, "% of a core", at_most=1
        )
