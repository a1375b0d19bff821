"""`check`, and handles that travel in messages."""

import pickle

import numpy as np
import pytest

import treepack
from channel.workers import LONG, die, fail, join, start
from treepack import Broadcast, Channel, PeerDiedError, ProducerError, TreepackError, UnpackError


def send_and_die(channel):
    channel.put("backlog")
    die()


def take_and_die(channel):
    channel.get()
    die()


@pytest.mark.parametrize(
    ("work", "error"),
    [(fail, ProducerError), (send_and_die, PeerDiedError), (take_and_die, PeerDiedError)],
)
def test_check_reports_a_failure_behind_a_backlog_once(work, error):
    channel = Channel()
    channel.put(1), channel.put(2), channel.check()
    child = start(work, channel)
    child.join()
    with pytest.raises(error) as caught:
        channel.check()
    assert pickle.loads(pickle.dumps(caught.value)).pid == child.pid
    channel.check()
    backlog = channel.qsize()
    channel.shutdown()
    assert len(list(channel)) == backlog > 0


def serve(requests):
    for request in requests:
        newest = request["topic"].subscribe(latest=True).get()
        request["reply to"].put((newest, request["table"]["b"].sum(), request["rows"][0], len))


def test_a_request_names_where_to_reply(context):
    requests = Channel()
    server = start(serve, requests, context=context)
    replies, topic = Channel(allow_pickle=True), Broadcast()
    topic.put("news")
    shared = {"table": treepack.share({"b": np.ones(3)}), "rows": treepack.share([7])}
    for _ in range(3):
        requests.put({"reply to": replies, "topic": topic, **shared})
        assert replies.get(timeout=LONG) == ("news", 3, 7, len)
    requests.shutdown()
    join(server)


def test_a_handle_opens_only_from_a_trusted_frame():
    frame = treepack.pack({"reply to": (channel := Channel())})
    with pytest.raises(UnpackError, match="another process's memory.*trusted=True"):
        treepack.unpack(frame)
    assert type(treepack.view(frame)["reply to"]) is tuple
    treepack.unpack(frame, trusted=True)["reply to"].put(1)
    assert channel.get() == 1
    channel.close()
    with pytest.raises(TreepackError, match="cannot reach the channel"):
        treepack.unpack(frame, trusted=True)["reply to"].put(1)
    with pytest.raises(treepack.PackError, match="closed"):
        treepack.pack([channel])


@pytest.mark.parametrize("make", [treepack.share, Channel, Broadcast])
def test_a_handle_unpickles_only_with_its_receiver_s_consent(make):
    def read(handle):
        if make is treepack.share:
            return handle[0]
        reader = handle.subscribe() if make is Broadcast else handle
        handle.put(len)
        return reader.get()

    own = make([len], allow_pickle=True) if make is treepack.share else make(allow_pickle=True)
    frame, carrier = treepack.pack(own), Channel()
    carrier.put(own)
    unconsenting = treepack.unpack(frame, trusted=True)
    copy = pickle.loads(pickle.dumps(unconsenting))
    for handle in unconsenting, copy, carrier.get(), treepack.share([own])[0]:
        with pytest.raises(UnpackError, match="was pickled"):
            read(handle)
    assert read(treepack.unpack(frame, allow_pickle=True)) is read(own) is len
