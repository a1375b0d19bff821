import datetime
import math
from collections import Counter, OrderedDict, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest

from support.roundtrip import refusal, round_trip, round_trip_everywhere
from support.strategies import Box, Color, Pair
from treepack import pack, unpack

KEYS = [
    *(None, True, 2, -(2**70), 2.5, math.nan, "a", "é", b"a", 1j, (), (1, ("a", None))),
    *(frozenset([1, (2,)]), datetime.date.min, np.int8(7), np.str_("n"), Color.RED),
    *(Pair(1, "b"), Box(3)),
]


@pytest.mark.parametrize("kind", [list, tuple, set, frozenset, deque])
@pytest.mark.parametrize("items", [[], [1], list(range(300)), KEYS], ids=len)
def test_collections(kind, items):
    round_trip_everywhere(kind(items))


@pytest.mark.parametrize("kind", [dict, OrderedDict, Counter])
@pytest.mark.parametrize("size", [0, 1, 2, 16, 17, 64, 65, 300, 70_000])
def test_mappings_keep_their_order(kind, size):
    round_trip(kind({f"key{index * 7919 % size}": index for index in range(size)}))


@pytest.mark.parametrize("key", KEYS, ids=ascii)
def test_any_packable_key(key):
    round_trip_everywhere({key: 1, "other": 2})


def test_keys_of_every_type_in_one_dict():
    round_trip_everywhere(dict(zip(KEYS, reversed(KEYS), strict=True)))


def test_two_nan_keys_stay_two():
    keys = [float("nan"), float("nan")]
    round_trip_everywhere(dict(zip(keys, "ab", strict=True)))
    round_trip_everywhere(set(keys))


def test_a_dict_with_deleted_entries():
    mapping = {index: str(index) for index in range(100)}
    for index in range(0, 100, 3):
        del mapping[index]
    round_trip_everywhere(mapping | {0: "back"})


def test_the_dicts_of_instances():
    class Holder:
        def __init__(self, **attributes):
            for name, value in attributes.items():
                setattr(self, name, value)

    # CPython stores these with one table of keys for the class, whatever their order.
    round_trip([vars(Holder(a=1, b=2)), vars(Holder(b=3, a=4)), vars(Holder(b=5))])


@pytest.mark.parametrize("make", [list, dict, set, bytearray, deque, lambda: [1], lambda: {"a": 1}])
def test_equal_mutable_containers_come_back_as_separate_objects(make):
    assert len(set(map(id, round_trip([make() for _ in range(100)])))) == 100
    rows = round_trip([{"key": make()} for _ in range(100)])
    assert len({id(row["key"]) for row in rows}) == 100


def test_an_ordered_dict_keeps_a_moved_key():
    mapping = OrderedDict(a=1, b=2, c=3)
    mapping.move_to_end("a")
    assert list(round_trip(mapping)) == ["b", "c", "a"]


@pytest.mark.parametrize("kind", [OrderedDict, Counter])
def test_attributes_of_a_mapping_are_kept(kind):
    mapping = kind(a=1)
    mapping._metadata = {"version": 2}
    mapping.keys = "shadows a method"
    assert vars(unpack(pack(mapping))) == vars(mapping)


def test_a_counter_keeps_counts_that_are_not_positive():
    round_trip(Counter(a=0, b=-2, c=1.5))


@pytest.mark.parametrize("factory", [None, int, float, str, bytes, list, tuple, dict, set, bool])
def test_defaultdict(factory):
    round_trip_everywhere(defaultdict(factory, {"a": [1], 2: None}))


@pytest.mark.parametrize("factory", [lambda: 0, Counter, print, type("list", (), {})])
def test_a_defaultdict_with_any_other_factory_is_refused(factory):
    assert refusal([defaultdict(factory)], r"factory.*dict\(\.\.\.\)").path == "tree[0]"


@pytest.mark.parametrize("maxlen", [None, 0, 2, 10**12])
def test_a_deque_keeps_its_bound(maxlen):
    round_trip_everywhere(deque([1, "a", None], maxlen))


def test_namespace():
    round_trip_everywhere(SimpleNamespace(b=1, a=SimpleNamespace(), **{"not a name": np.eye(2)}))


def test_packing_leaves_its_input_alone():
    counts, masked = defaultdict(int, a=1), np.ma.array([1, 2], mask=[0, 1])
    attributes, array = dict(vars(masked)), np.arange(3, dtype=">i4")
    pack([counts, masked, array])
    assert counts == {"a": 1}
    assert all(vars(masked)[name] is value for name, value in attributes.items())
    assert array.flags.writeable
    assert array.tobytes() == bytes([0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 2])
