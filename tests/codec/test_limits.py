"""Cycles, depth, blow-up and `max_size`: each ends in a quick, clear refusal."""

import collections
import decimal
import pathlib
import subprocess
import sys
import types

import numpy as np
import pytest

from support.memory import MB, linux_only, peak_growth
from support.roundtrip import refusal
from support.strategies import Box, object_array
from treepack import UnpackError, pack, unpack, view

MAX_DEPTH = 512


def nest(wrap, depth, tree=0):
    for _ in range(depth):
        tree = wrap(tree)
    return tree


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: inner,
        lambda inner: (1, inner),
        lambda inner: {"key": inner},
        lambda inner: [inner, inner],
        lambda inner: [inner] * 1000,
        lambda inner: collections.OrderedDict(key=inner),
        lambda inner: collections.deque([inner]),
        lambda inner: types.SimpleNamespace(key=inner),
        lambda inner: object_array([inner]),
        lambda inner: slice(inner),
        Box,
    ],
)
def test_a_cycle_is_refused(wrap):
    loop = []
    loop.append(wrap(loop))
    error = refusal({"start": loop}, "cycle")
    assert error.path.startswith('tree["start"]')
    assert len(error.path) < 100
    loop.clear()


@linux_only
@pytest.mark.timeout(30)
def test_a_cycle_in_a_large_tree_is_found_early():
    tree = {"data": [index + 0.5 for index in range(500_000)]}
    tree["self"] = tree
    assert peak_growth(lambda: refusal(tree, "cycle")) < 200 * MB


def test_an_object_array_that_holds_itself():
    array = np.empty(1, object)
    array[0] = array
    refusal(array, "cycle")
    array[0] = None


@pytest.mark.parametrize(
    "wrap", [lambda x: [x], lambda x: (x,), lambda x: {"k": x}, lambda x: [None, x, "a"]]
)
def test_the_depth_limit_is_the_same_on_both_sides(wrap):
    frame = pack(nest(wrap, MAX_DEPTH))
    assert pack(unpack(frame)) == frame
    view(frame).verify()
    error = refusal(nest(wrap, MAX_DEPTH + 1), "512")
    assert len(str(error)) < 4000


def test_an_object_and_its_fields_are_two_levels():
    frame = pack(nest(Box, MAX_DEPTH // 2))
    assert pack(unpack(frame)) == frame
    refusal(nest(Box, MAX_DEPTH // 2 + 1), "512")


def test_depth_is_counted_through_a_tie():
    shared = object_array([nest(lambda x: [x], 300)])
    refusal([shared, nest(lambda x: [x], 300, shared)], "512")


def test_a_very_deep_tree():
    refusal(nest(lambda x: [x], 200_000), "512")


SMALL_STACK = """
import collections, threading
from treepack import PackError, pack, unpack, view

def work():
    for tree in trees:
        frame = pack(tree)
        results.append(unpack(frame))
        view(frame).verify()
        assert pack(results[-1]) == frame
        try:
            pack([[tree]])
        except PackError:
            print("refused")

trees, results = [], []
for wrap, depth in [
    (lambda x: [x], 512),
    (lambda x: {"k": x}, 512),
    (lambda x: (None, x), 512),
    (lambda x: [1, x, "a"], 512),
    (lambda x: collections.deque([x]), 256),
]:
    tree = 0
    for _ in range(depth):
        tree = wrap(tree)
    trees.append(tree)
threading.stack_size(128 * 1024)
thread = threading.Thread(target=work)
thread.start()
thread.join()
"""


def test_the_deepest_tree_fits_a_small_thread_stack():
    done = subprocess.run([sys.executable, "-c", SMALL_STACK], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["refused"] * 5), done.stderr


@linux_only
@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    ("wrap", "depth"),
    [
        (lambda x: [x, x], 100),
        (lambda x: (x, x), 100),
        (lambda x: {"a": x, "b": x}, 100),
        (lambda x: [x] * 1000, 5),
        (lambda x: Box(x, x), 100),
        (lambda x: collections.deque([x, x]), 100),
    ],
)
def test_a_tree_that_would_blow_up_is_refused(wrap, depth):
    tree = nest(wrap, depth)
    assert peak_growth(lambda: refusal(tree, "shared|repeat")) < 1000 * MB


@pytest.mark.timeout(30)
def test_one_large_blob_a_million_times_is_stored_once_or_refused():
    assert len(pack([b"x" * MB] * MB)) < 2 * MB
    refusal([bytearray(MB)] * MB, "shared|repeat|too large")


def test_a_broadcast_array_larger_than_memory():
    with pytest.raises((MemoryError, TypeError)):
        pack(np.broadcast_to(np.uint8(1), (2**31, 2**31)))


@pytest.mark.parametrize(
    ("row", "count"), [([0] * 1000, 1000), ((0,) * 20, 800_000)], ids=["long", "many"]
)
def test_ordinary_repetition_is_not_a_blow_up(row, count):
    assert view(pack([row] * count))[-1].unpack() == row


@pytest.mark.parametrize(
    "make",
    [
        lambda: [None] * 6_000_000,
        lambda: [[] for _ in range(1_200_000)],
        lambda: [{} for _ in range(500_000)],
        lambda: [decimal.Decimal("7" * 100_000)] * 1000,
        lambda: [pathlib.PurePosixPath("a" * 100_000)] * 200,
    ],
    ids=["nones", "lists", "dicts", "decimals", "paths"],
)
@pytest.mark.parametrize("compress", [None, "zstd"])
def test_whatever_pack_writes_opens_by_default(make, compress):
    tree = make()
    assert unpack(pack(tree, compress=compress)) == tree


def test_max_size_refuses_with_the_fix():
    tree = {"rows": [{"id": index} for index in range(10_000)]}
    frame = pack(tree)
    with pytest.raises(UnpackError, match=r"max_size \(100000 bytes\)"):
        unpack(frame, max_size=100_000)
    with pytest.raises(UnpackError, match="max_size"):
        view(frame)["rows"].unpack(max_size=100_000)
    assert view(frame)["rows"][5].unpack(max_size=100_000) == {"id": 5}
    assert unpack(frame, max_size=100 * MB) == unpack(frame, max_size=2**63) == tree


def test_max_size_counts_copies_but_not_views():
    frame = pack(np.zeros(MB, np.uint8))
    assert unpack(frame, max_size=10_000).size == MB
    with pytest.raises(UnpackError, match="max_size"):
        unpack(frame, max_size=10_000, copy=True)


@pytest.mark.parametrize(
    "item", [np.str_("x" * 100_000), decimal.Decimal("7" * 100_000)], ids=["str", "Decimal"]
)
def test_max_size_counts_what_rebuilding_allocates(item):
    with pytest.raises(UnpackError, match="max_size"):
        unpack(pack([item] * 100), max_size=5 * MB)


@linux_only
def test_max_size_refuses_before_it_allocates():
    frame = pack([None] * 4_000_000)

    def refused():
        with pytest.raises(UnpackError, match="max_size"):
            unpack(frame, max_size=MB)

    assert peak_growth(refused) < 5 * MB


def test_a_bad_max_size():
    with pytest.raises(ValueError, match="max_size"):
        unpack(pack(1), max_size=-1)
    with pytest.raises(TypeError, match="integer"):
        unpack(pack(1), max_size=1.5)
