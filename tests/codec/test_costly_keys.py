"""Hashing and comparing keys counts against `max_size`, and `pack` counts the same."""

import dataclasses
import itertools
import sys

import pytest

from support.roundtrip import refusal, round_trip
from treepack import UnpackError, pack, register, unpack, view

# Each list has one hash: -1 and -2 share theirs.
COLLIDING = {
    "tuples": [(*row, *[0] * 300) for row in itertools.product([-1, -2], repeat=8)],
    "ints": [(1 << 9000) + sys.hash_info.modulus * step for step in range(400)],
}


@register(shared=True)
@dataclasses.dataclass(frozen=True)
class Node:
    id: int
    parents: tuple

    def __hash__(self):
        return self.id


@dataclasses.dataclass(eq=False)
class Loop:
    next: object = None


@pytest.mark.parametrize("container", [set, frozenset, dict.fromkeys])
@pytest.mark.parametrize("kind", COLLIDING)
def test_colliding_keys_open_by_default_and_count_against_max_size(kind, container):
    keys = container(COLLIDING[kind])
    frame = pack([keys])
    assert unpack(frame) == [keys]
    assert list(view(frame)[0]) == list(keys)
    assert unpack(pack([list(keys)]), max_size=10**7)
    with pytest.raises(UnpackError, match=r"tree\[0\].*max_size"):
        unpack(frame, max_size=10**7)


def test_ordinary_compound_keys_cost_little():
    grid = dict.fromkeys(itertools.product(range(-5, 5), repeat=4), 0)
    round_trip(grid, max_size=500 * len(grid))


def test_a_shared_class_is_not_weighed_by_its_fields():
    node = Node(0, ())
    for index in range(1, 60):
        node = Node(index, (node, node))
    (found,) = unpack(pack({node}))
    assert found.id == 59
    assert found.parents[0] is found.parents[1]


def test_a_key_that_holds_itself_is_a_cycle():
    loop = Loop()
    loop.next = loop
    refusal({loop: 1}, "cycle")


def test_keys_that_no_frame_could_pay_for_are_refused():
    huge = 1 << 100_000_000
    error = refusal({"a": {huge, huge + sys.hash_info.modulus}}, "too long to hash and compare")
    assert error.path == 'tree["a"]'
