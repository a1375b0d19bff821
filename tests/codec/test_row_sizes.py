"""The choice between rows and columns keeps frames small."""

import dataclasses
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from support.plain_trees import MAX_BYTES_OVER_MSGPACK, bytes_over_msgpack, small_plain_trees
from support.roundtrip import round_trip
from support.strategies import Color
from treepack import pack, register


def has_a_wasteful_form(tree):
    """Whether it has wide text, or so many containers side by side that they become columns."""
    if isinstance(tree, str):
        return max(tree, default="") > "\xff"
    if not isinstance(tree, list | dict):
        return False
    children = list(tree.values()) if isinstance(tree, dict) else tree
    containers = sum(isinstance(child, list | dict) for child in children)
    return containers > 32 or any(map(has_a_wasteful_form, children))


def test_a_small_plain_tree_is_about_as_small_as_in_msgpack():
    trees = [tree for tree in small_plain_trees(3000) if not has_a_wasteful_form(tree)]
    worst = max(trees, key=bytes_over_msgpack)
    assert bytes_over_msgpack(worst) <= MAX_BYTES_OVER_MSGPACK, worst


@dataclasses.dataclass(slots=True)
class Sparse:
    id: int = 0
    note: str = ""
    a: None = None
    b: None = None
    c: None = None
    d: None = None


@pytest.mark.parametrize(
    ("item", "count", "most"),
    [
        (datetime(2026, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo")), 20, 300),
        (datetime(2026, 1, 1, tzinfo=UTC), 40, 300),
        (Color.RED, 40, 200),
        ("a label", 500, 200),
        (None, 500, 100),
        ({"k" * 200: 1}, 20, 400),
        (Sparse(1, "x" * 300), 500, 1000),
    ],
    ids=["zone", "datetime", "enum", "label", "None", "long key", "sparse record"],
)
def test_a_list_of_repeats_is_small(item, count, most):
    register(Sparse)
    round_trip([item] * count)
    assert len(pack([item] * count)) <= most
