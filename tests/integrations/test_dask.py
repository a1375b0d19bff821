"""`Packed` on a real cluster of worker processes."""

import os

import numpy as np
import pytest
from dask.base import tokenize
from dask.sizeof import sizeof
from distributed import Client, LocalCluster
from distributed.protocol import deserialize, serialize

import treepack
from support.compare import assert_same
from treepack import Packed


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=str(tmp_path_factory.mktemp("dask")),
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def rows(count):
    return [np.full(n % 50, n, np.int32) for n in range(count)]


def test_dask_sends_the_frame_as_one_buffer_without_a_copy():
    packed = Packed(rows(1000))
    header, frames = serialize(packed)
    assert [bytes(frame) for frame in frames[1:]] == [treepack.pack(rows(1000))]
    assert np.shares_memory(deserialize(header, frames).unpack()[7], packed.unpack()[7])


def test_dask_knows_its_size_and_names_it_by_content():
    assert sizeof(Packed(np.zeros(10**6, np.uint8))) == pytest.approx(10**6, rel=0.01)
    assert tokenize(Packed(rows(9))) == tokenize(Packed(rows(9))) != tokenize(Packed(rows(10)))


def test_from_client_to_worker_to_worker_to_client(client):
    def double(packed):
        seen = packed.unpack()
        return Packed({"rows": [row * 2 for row in seen["rows"]], "by": [*seen["by"], os.getpid()]})

    first, second = client.nthreads()
    start = client.scatter(Packed({"rows": rows(3000), "by": [os.getpid()]}), workers=[first])
    middle = client.submit(double, start, workers=[first])
    result = client.submit(double, middle, workers=[second]).result().unpack()
    assert_same(result["rows"], [row * 4 for row in rows(3000)])
    assert len(set(result["by"])) == 3


def test_inside_collections_and_as_a_plain_argument(client):
    trees = {"a": [Packed(rows(3)), Packed("text")], "b": 1}
    back = client.submit(lambda same: same, trees).result()
    assert_same([packed.unpack() for packed in back["a"]], [rows(3), "text"])


def test_a_frame_that_dask_cuts_into_pieces(client):
    count = 20_000_000
    first, second = client.nthreads()
    made = client.submit(lambda: Packed([np.arange(count, dtype=np.int32)]), workers=[first])
    intact = client.submit(
        lambda packed: np.array_equal(packed.view()[0], np.arange(count, dtype=np.int32)),
        made,
        workers=[second],
    )
    assert intact.result()


def test_a_refusal_reaches_the_client_with_its_path(client):
    with pytest.raises(treepack.PackError) as caught:
        client.submit(lambda: Packed([1, object()])).result()
    assert caught.value.path == "tree[1]"
