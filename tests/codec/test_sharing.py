"""An array met twice is stored once. Containers are written by value."""

import numpy as np
import pytest

from support.compare import assert_same
from support.roundtrip import round_trip
from support.strategies import Box, object_array
from treepack import Ragged, pack, unpack, view

TIED = {
    "plain": lambda: np.arange(10_000),
    "strided": lambda: np.arange(20_000)[::2],
    "objects": lambda: object_array([index / 3 for index in range(10_000)]),
    "masked": lambda: np.ma.array(np.arange(10_000), mask=True),
    "fields": lambda: np.array([(index / 3, None) for index in range(10_000)], "f8,O"),
    "ragged": lambda: Ragged(np.arange(10_000), [0, 5, 10_000]),
}


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("kind", TIED)
def test_an_array_met_twice_is_stored_once_and_comes_back_as_one(kind, copy):
    array = TIED[kind]()
    frame = pack({"a": array, "b": [1, (array,)], "c": Box(array)})
    assert len(frame) < len(pack(array)) + 512
    result = unpack(frame, copy=copy)
    assert result["a"] is result["b"][1][0] is result["c"].content
    assert_same(result["a"], array)


@pytest.mark.parametrize("shape", [(), (0,), (1,)])
def test_small_arrays_are_tied_too(shape):
    first, second = round_trip([np.zeros(shape)] * 2)
    assert first is second


def test_equal_arrays_are_not_tied():
    first, second = unpack(bytearray(pack([np.zeros(3), np.zeros(3)])))
    first[0] = 1
    assert second[0] == 0


def test_views_of_one_array_are_separate_values():
    array = np.arange(9).reshape(3, 3)
    round_trip([array, array.T, array[:2], array.view("f8"), array[::-1], array.ravel()])


def test_ties_inside_a_column():
    arrays = [np.full(index + 1, index) for index in range(5)]
    picks = np.random.default_rng(0).integers(0, 5, 1000).tolist()
    rows = round_trip([{"id": pick, "array": arrays[pick]} for pick in picks])
    assert len({id(row["array"]) for row in rows}) == 5


def test_a_tie_met_first_in_a_later_column():
    a, b = np.zeros(2), np.ones(3)
    first, second = round_trip([{"x": a, "y": b}, {"x": b, "y": a}])
    assert first["x"] is second["y"]
    assert first["y"] is second["x"]


def test_an_array_held_only_by_a_container_that_is_met_twice():
    holder = [{"deep": (np.arange(10_000),)}]
    frame = pack([holder, holder])
    first, second = unpack(frame)
    assert len(frame) < 81_000
    assert first[0]["deep"][0] is second[0]["deep"][0]


def test_an_array_tied_to_the_inside_of_another():
    values = np.arange(4)
    plain, ragged, objects = round_trip([values, Ragged(values, [0, 4]), object_array([values])])
    assert plain is ragged.values is objects[0]


def test_a_tie_resolves_from_any_subtree():
    array = np.arange(5)
    lazy = view(pack({"first": [array], "second": [array, array]}))
    one, other = lazy["second"].unpack()
    assert one is other
    assert_same(one, array)
    assert_same(lazy["second"][1], array)


@pytest.mark.parametrize("container", [[1], {"a": 1}, {1}, bytearray(b"a"), Box([1])], ids=repr)
def test_a_container_met_twice_is_written_by_value(container):
    first, second = round_trip([container, container])
    assert first is not second


def test_short_lived_arrays_at_one_address_are_not_tied():
    # Each state holds a new view of the values, which could be freed before the next is made.
    round_trip([Ragged(np.arange(index), [0, index]) for index in range(200)])
    round_trip([np.ma.array([index], mask=[index % 2]) for index in range(200)])
