import dataclasses
import gc
import os
import pickle

import numpy as np
import pytest

from channel import workers
from channel.workers import FORK, LONG, descriptors, join, start
from support.compare import assert_same
from treepack import Channel, PackError, Ragged, TreepackError, share


@dataclasses.dataclass
class Sample:
    tokens: np.ndarray
    label: str


def records(count, width):
    tokens = np.arange(width)
    return [{"id": i, "text": f"row {i}", "tokens": tokens[: width - i % 9]} for i in range(count)]


@pytest.mark.parametrize(
    "tree",
    [
        records(5, 10),
        [Sample(np.arange(3), "a"), Sample(np.arange(4), "b")],
        (1, "two", [3.0], {4}, None, 1 + 2j),
        np.arange(6).reshape(3, 2),
        [],
    ],
    ids=["records", "dataclasses", "mixed", "array", "empty"],
)
def test_items_come_back_as_themselves(tree):
    shared = share(tree)
    assert len(shared) == len(tree)
    assert_same([shared[i] for i in range(len(tree))], list(tree))
    assert_same(list(shared), list(tree))
    with pytest.raises(IndexError):
        shared[len(tree)]


def test_indexes_as_a_sampler_gives_them():
    tree = records(5, 10)
    assert_same([share(tree)[i] for i in (np.int64(2), -1)], [tree[2], tree[-1]])
    assert_same(share(tree)[1:4], tree[1:4])


def test_a_dict_and_a_ragged():
    shared = share({"train": records(2, 10), 7: "seven"})
    assert (list(shared), shared[7], "train" in shared) == (["train", 7], "seven", True)
    assert_same(shared["train"], records(2, 10))
    with pytest.raises(KeyError):
        shared["test"]
    assert share(Ragged.from_arrays([np.arange(2), np.arange(3)]))[1].tolist() == [0, 1, 2]


def test_what_cannot_be_shared():
    with pytest.raises(PackError):
        share([print])
    with pytest.raises(TypeError, match="needs a container"):
        share(3)


def test_it_is_sealed():
    shared = share([np.arange(3)])
    with pytest.raises(ValueError, match="read-only"):
        shared[0][0] = 1
    with pytest.raises(PermissionError):
        os.pwrite(shared._descriptor, b"x", 0)


def test_arrays_outlive_the_handle_which_leaves_nothing_open():
    gc.collect()
    before = descriptors()
    array = share([np.arange(5000)])[0]
    assert descriptors() == before
    assert array.sum() == sum(range(5000))


def test_a_handle_reaches_processes_and_pools(context):
    tree, channel = records(1000, 100), Channel()
    with context.Pool(1) as pool:
        shared = share(tree)
        assert len(pickle.dumps(shared)) < 200
        assert_same(pool.apply(workers.item, (shared, 5)), tree[5])
    process = start(workers.send_item, shared, 7, channel, context=context)
    del shared
    assert_same(channel.get(timeout=LONG), tree[7])
    join(process)


def test_a_pickle_of_a_dropped_handle_fails_on_use():
    stale = pickle.dumps(share([1]))
    other = share([2])
    with pytest.raises(TreepackError, match="keep it open"):
        pickle.loads(stale)[0]
    assert other[0] == 2


def test_workers_do_not_duplicate_it():
    tree, channel = records(20_000, 320), Channel()
    total, size = sum(int(row["tokens"].sum()) for row in tree), 20_000 * 320 * 8
    shared = share(tree)
    processes = [start(workers.read_all, shared, channel, context=FORK) for _ in range(4)]
    results = [channel.get(timeout=LONG) for _ in processes]
    join(*processes)
    assert [result[0] for result in results] == [total] * 4
    assert max(result[1] for result in results) < 0.05 * size
