"""A repeated string is stored once, however many others there are and in whatever order."""

import random

import pytest

from format.reader import read
from support.compare import assert_same
from support.memory import MB
from support.roundtrip import feature_bits
from treepack import pack, pack_parts, unpack, view

kinds = pytest.mark.parametrize("kind", [str, str.encode], ids=["str", "bytes"])


def arrange(order, distinct, count):
    if order == "rotation":
        return [index % distinct for index in range(count)]
    if order == "runs":
        return [index * distinct // count for index in range(count)]
    if order == "distinct first":
        return [*range(distinct), *[0] * (count - distinct)]
    return random.Random(0).choices(range(distinct), k=count)


orders = pytest.mark.parametrize("order", ["rotation", "runs", "distinct first", "shuffled"])


@kinds
@orders
@pytest.mark.parametrize(
    ("distinct", "size"), [(2048, 1000), (1921, 1000), (3, 1000), (30_000, 20)]
)
def test_size_follows_the_distinct_values(kind, order, distinct, size):
    texts = [kind(f"{index:0{size}}") for index in range(distinct)]
    tree = [texts[index] for index in arrange(order, distinct, 100_000)]
    frame = pack(tree)
    assert len(frame) < distinct * (size + 4) + 2 * len(tree) + 1000 < 5 * MB
    assert unpack(frame) == tree


@kinds
@pytest.mark.parametrize("others", [0, 5, 100_000])
@pytest.mark.parametrize("repeats", [2, 15, 200])
def test_a_few_long_repeats_among_distinct_values(kind, repeats, others):
    rest = [kind(str(index)) for index in range(others)]
    tree = [*rest, *(kind("long " * 20_000) for _ in range(repeats))]
    assert len(pack(tree)) < len(pack(rest)) + 100_000 + 8 * len(tree) + 1000
    assert unpack(pack(tree)) == tree


@kinds
@pytest.mark.parametrize("count", [2, 20, 200])
def test_long_repeats_in_a_small_message(kind, count):
    medium, long = kind("m" * 1000), kind("l" * 5000)
    records = [{"id": index, "prompt": long} for index in range(count)]
    tree = {"step": 1, "texts": [None, *[medium] * (count + 1)], "records": records}
    assert len(pack(tree)) < 6500 + 8 * count
    assert unpack(pack(tree)) == tree


@kinds
def test_long_values_that_differ_in_one_place(kind):
    texts = [kind("x" * 100 + f"{index:05}" + "x" * 900) for index in range(20_000)]
    frame = pack(texts * 3)
    assert len(frame) < 21 * MB
    assert unpack(frame) == texts * 3


@pytest.mark.parametrize("options", [{}, {"checksum": True}, {"compress": "lz4", "checksum": True}])
def test_coded_bytes_are_named_and_read_in_every_way(options):
    tree = {"rows": [{"blob": bytes([index % 2]) * 20_000} for index in range(9)], "end": 1}
    frame = pack(tree, **options)
    assert feature_bits(frame) & 16 and frame[49:60] == b"coded bytes"
    assert b"".join(pack_parts(tree, **options)) == frame
    for back in unpack(frame), read(frame), view(frame).unpack():
        assert_same(back, tree)
    assert view(frame)["rows"][3]["blob"] == b"\1" * 20_000
    view(frame).verify()


def test_a_frame_that_gains_little_has_no_coded_bytes():
    assert feature_bits(pack([b"a"] * 1100)) == 0


def test_bytearrays_stay_apart():
    first, second = unpack(pack([bytearray(5000)] * 2))
    assert first is not second


@pytest.mark.parametrize("options", [{}, {"checksum": True}, {"compress": "lz4"}])
def test_strings_that_go_straight_to_the_frame(options):
    choices = random.Random(0)
    alphabets = ["a", "é", "東", "🌳", "a\ud800"]
    sizes = [0, 1, 63, 300, 3000, 5461, 16_384, 40_000]
    texts = [f"{n}{choices.choice(alphabets) * choices.choice(sizes)}" for n in range(900)]
    tree = [texts, [text.encode(errors="replace") for text in texts], "é" * 9 * MB]
    frame = pack(tree, **options)
    assert unpack(frame) == tree
    assert b"".join(pack_parts(tree, **options)) == frame
