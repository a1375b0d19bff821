"""A list takes the tightest form that is exact, and the form never shows."""

import datetime
import itertools
from collections import OrderedDict

import numpy as np
import pytest

from support.compare import assert_same
from support.roundtrip import address, round_trip
from support.strategies import Access, Box, Color, Pair
from treepack import pack, unpack, view

# Each kind is easy to mistake for one of its neighbours.
KINDS = {
    "none": lambda i: None,
    "bool": lambda i: i % 2 == 0,
    "zero": lambda i: 0,
    "byte": lambda i: i % 256,
    "negative": lambda i: -1 - i,
    "int64": lambda i: 2**63 - 1 - i,
    "uint64": lambda i: 2**63 + i,
    "big int": lambda i: 2**64 + i,
    "float": lambda i: float(i),
    "float zero": lambda i: 0.0,
    "negative zero": lambda i: -0.0,
    "numpy float": np.float64,
    "numpy int": np.int64,
    "numpy bool": np.bool_,
    "flag": lambda i: Access(i % 4),
    "enum": lambda i: Color.RED,
    "word": lambda i: "abc"[i % 3],
    "text": lambda i: f"text {i}",
    "wide text": lambda i: f"名{i}",
    "numpy text": lambda i: np.str_("a"),
    "bytes": lambda i: b"a",
    "bytearray": lambda i: bytearray(b"a"),
    "empty list": lambda i: [],
    "list": lambda i: [i, i],
    "float list": lambda i: [0.5] * (i % 3),
    "empty tuple": lambda i: (),
    "pair": lambda i: (i, i),
    "triple": lambda i: (i, i, i),
    "named tuple": lambda i: Pair(i, i),
    "set": lambda i: {i},
    "frozenset": lambda i: frozenset([i]),
    "empty dict": lambda i: {},
    "record": lambda i: {"left": i, "right": i},
    "reordered record": lambda i: {"right": i, "left": i},
    "shorter record": lambda i: {"left": i},
    "longer record": lambda i: {"left": i, "right": i, "more": i},
    "numpy keys": lambda i: {np.str_("left"): i, "right": i},
    "ordered dict": lambda i: OrderedDict(left=i, right=i),
    "int key": lambda i: {1: i},
    "bool key": lambda i: {True: i},
    "float key": lambda i: {1.0: i},
    "zero key": lambda i: {(0.0,): i},
    "negative zero key": lambda i: {(-0.0,): i},
    "changing key": lambda i: {f"key{i}": i},
    "dataclass": Box,
    "date": lambda i: datetime.date.fromordinal(i + 1),
    "datetime": lambda i: datetime.datetime.fromordinal(i + 1),
    "rank 0": lambda i: np.array(i, "i8"),
    "vector": lambda i: np.arange(i % 4, dtype="i8"),
    "longlong vector": lambda i: np.arange(i % 4, dtype="q"),
    "swapped vector": lambda i: np.arange(i % 4, dtype=">i8"),
    "seconds": lambda i: np.arange(i % 4).astype("M8[s]"),
    "days": lambda i: np.arange(i % 4).astype("M8[D]"),
    "strided vector": lambda i: np.arange(9, dtype="i8")[:: i % 3 + 2],
    "matrix": lambda i: np.full((i % 3, 2), i),
    "wider matrix": lambda i: np.full((i % 3, 3), i),
    "fortran matrix": lambda i: np.arange(6).reshape(2, 3).T,
    "masked vector": lambda i: np.ma.array([i], mask=[i % 2]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_one_odd_element(kind):
    items = [KINDS[kind](index) for index in range(20)]
    round_trip(items)
    for make in KINDS.values():
        round_trip([*items, make(1)])
        round_trip([make(1), *items[:3]])
        round_trip([{"a": [item]} for item in (*items[:3], make(1))])


@pytest.mark.parametrize("kind", ["byte", "float", "word", "text", "list", "record", "vector"])
@pytest.mark.parametrize("odd", ["none", "bool", "uint64", "reordered record", "matrix"])
def test_one_odd_element_at_the_end_of_a_long_list(kind, odd):
    items = [*map(KINDS[kind], range(5000)), KINDS[odd](1)]
    round_trip(items)


@pytest.mark.parametrize("variants", [2, 3, len(KINDS)])
def test_each_item_of_a_long_mixed_list_can_be_reached(variants):
    makers = list(KINDS.values())[:variants]
    choices = np.random.default_rng(0).integers(0, variants, 150 * variants)
    items = [makers[choice](index) for index, choice in enumerate(choices.tolist())]
    round_trip(items)
    lazy = view(pack([[item] for item in items]))
    for index in range(0, len(items), 7):
        assert_same(lazy[index].unpack(), [items[index]])


def test_more_shapes_of_record_than_a_byte_can_count():
    round_trip([{f"key{index % 700}": index, "same": None} for index in range(3000)])


def test_more_dtypes_than_a_byte_can_count():
    round_trip([np.zeros(1, f"S{index % 300 + 1}") for index in range(900)])


@pytest.mark.parametrize("distinct", [1, 255, 257, 70_000])
def test_repeated_words(distinct):
    words = [f"w{index % distinct}" for index in range(3 * distinct + 100)]
    assert unpack(pack(words)) == words


def test_ints_at_every_pair_of_widths():
    edges = [s * 2**bits - d for bits in (7, 8, 16, 32, 63, 64) for s in (1, -1) for d in (0, 1)]
    for first, last in itertools.product(edges, repeat=2):
        round_trip([first] * 5 + [last])


@pytest.mark.parametrize("total", [255, 256, 65_535, 65_536])
def test_offsets_at_each_width(total):
    tree = [["a" * (total - 1), "b"], [[0] * (total - 1), [1]]]
    assert unpack(pack(tree)) == tree
    round_trip([np.zeros(total - 1, "u1"), np.ones(1, "u1")])


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda i: None, 0),
        (lambda i: i % 2 == 0, 1),
        (lambda i: i % 256, 1),
        (lambda i: -i, 2),
        (lambda i: i << 16, 4),
        (lambda i: i / 7, 8),
        (lambda i: ["a long word", "another word"][i % 2], 1),
        (lambda i: {"a long key": i % 256, "another key": i}, 3),
        (lambda i: Box(i % 256, i), 3),
        (lambda i: (i % 256, i), 3),
        (lambda i: [i % 256] * (i % 3), 3),
        (lambda i: np.zeros(i % 3, "u1"), 3),
    ],
)
def test_bytes_an_item(make, size):
    count = 10_000
    assert len(pack([make(index) for index in range(count)])) <= size * count + 512


def test_like_arrays_lie_end_to_end():
    rows = round_trip([np.ones((length, 3), "f4") for length in (2, 5, 1)])
    assert [address(row) - address(rows[0]) for row in rows] == [0, 24, 84]


def test_nested_ragged_lists():
    sizes = [[2, 0, 3], [], [1], [4, 4]]
    round_trip([[[np.full((n, 2), n, "f2")] for n in row] for row in sizes])
