"""What would not come back exactly is refused, with its path."""

import collections
import datetime
import pickle
import types

import numpy as np
import pytest

from support.roundtrip import refusal
from support.strategies import Box, Pair, object_array
from treepack import Packed, PackError, Ragged, TreepackError, pack, pack_into, pack_parts, view

BAD = object()


class Plain:
    pass


def subclass(base, *arguments):
    return type("Child", (base,), {})(*arguments)


@pytest.mark.parametrize(
    "value",
    [
        *(BAD, Plain(), Plain, int, print, lambda: 0, types, ..., NotImplemented),
        *(subclass(ValueError), collections.ChainMap()),
        *(collections.UserDict(), types.MappingProxyType({}), np.random.SeedSequence(0)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_unknown_types_are_named_with_the_fix(value):
    error = refusal({"a": [value]}, f"{type(value).__name__}.*treepack.register.*allow_pickle=True")
    assert error.path == 'tree["a"][0]'


@pytest.mark.parametrize("value", [iter([]), (x for x in ()), {}.keys(), map(str, [])])
def test_iterators_and_dict_views_suggest_a_list(value):
    refusal(value, r"list\(\.\.\.\)")


@pytest.mark.parametrize(
    "value",
    [
        *map(subclass, [int, float, complex, str, bytes, bytearray, list, tuple, dict, set]),
        *map(subclass, [frozenset, collections.OrderedDict, collections.deque, datetime.timedelta]),
        *(subclass(base, 1) for base in [np.float64, np.float32, np.str_]),
        subclass(types.SimpleNamespace),
        subclass(datetime.datetime, 2024, 1, 1),
        subclass(np.ndarray, 3),
        subclass(np.ma.MaskedArray, [1]),
        subclass(Ragged, np.zeros(1), [0, 1]),
    ],
    ids=lambda value: type(value).__base__.__name__,
)
def test_subclasses_are_not_flattened(value):
    refusal(value, f"Child is a subclass of .*{type(value).__base__.__name__}.*register")


@pytest.mark.parametrize("plain", [1, 1.5, "a", b"a", [1], (1,), {"a": 1}])
def test_a_subclass_at_the_end_of_a_column(plain):
    assert refusal([plain] * 1000 + [subclass(type(plain), plain)]).path == "tree[1000]"


def test_a_subclass_as_the_key_of_the_last_record():
    error = refusal([{"a": 1}] * 100 + [{subclass(str, "a"): 1}], "subclass of str")
    assert error.path.startswith("tree[100]")


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_numpy_subclasses():
    refusal(np.matrix([[1]]), "matrix is a subclass of numpy.ndarray")
    refusal(np.eye(2).view(np.matrix), "matrix is a subclass of numpy.ndarray")
    refusal(np.ma.array(np.matrix([[1]])), "matrix")


def test_views_and_packed_trees_suggest_unpacking():
    refusal(view(pack([1])), r"\.unpack\(\)")
    refusal(Packed([1]), r"\.unpack\(\)")


def test_an_unknown_tzinfo():
    moment = datetime.datetime(2024, 1, 1, tzinfo=subclass(datetime.tzinfo))
    error = refusal({"when": moment}, "Child.*tzinfo.*timezone.*ZoneInfo")
    assert error.path == 'tree["when"]'


@pytest.mark.parametrize(
    ("tree", "path"),
    [
        (BAD, "tree"),
        ([0, BAD], "tree[1]"),
        ((0, [BAD]), "tree[1][0]"),
        ({"batch": [{"tokens": []}] * 3 + [{"tokens": BAD}]}, 'tree["batch"][3]["tokens"]'),
        ([[1, 2], [], [3, BAD]], "tree[2][1]"),
        ([(1, "a"), (2, BAD)], "tree[1][1]"),
        ([1, "a", {"k": 1}, None, {"k": [BAD]}], 'tree[4]["k"][0]'),
        ({7: {None: BAD}}, "tree[7][None]"),
        ({(1, 2): BAD}, "tree[(1, 2)]"),
        ({'say "é"': BAD}, 'tree["say \\"é\\""]'),
        ({f"k{index}": index for index in range(999)} | {"last": BAD}, 'tree["last"]'),
        ([Box(1), Box(2, [BAD])], "tree[1].label[0]"),
        (Pair(0, {"a": Pair(BAD, 0)}), 'tree.right["a"].left'),
        (types.SimpleNamespace(a=[BAD]), "tree.a[0]"),
        (collections.OrderedDict(a=BAD), 'tree["a"]'),
        (collections.deque([0, BAD]), "tree[1]"),
        (object_array([0, BAD]), "tree[1]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_paths(tree, path):
    error = refusal(tree)
    assert error.path == path
    assert str(error) == f"{path}: {error.cause}"


@pytest.mark.parametrize("holder", [{BAD: 1}, {BAD}, {(1, BAD): 1}])
def test_the_path_of_a_key_leads_to_its_container(holder):
    assert refusal({"a": [holder]}).path.startswith('tree["a"][0]')


@pytest.mark.parametrize("key", ["k" * 10**6, 7**20_000, "\ud800"], ids=["long", "huge", "odd"])
def test_an_awkward_key_still_gives_a_short_message(key):
    assert len(str(refusal({key: BAD}, "object")).encode()) < 1000


def test_every_way_of_packing_refuses():
    buffer = bytearray(1000)
    for call in pack, pack_parts, lambda tree: pack_into(tree, buffer):
        with pytest.raises(PackError):
            call([np.ones(3), BAD])
    assert not any(buffer)


def test_the_error_is_a_type_error_that_survives_pickling():
    error = pickle.loads(pickle.dumps(refusal([BAD])))
    assert isinstance(error, TypeError)
    assert isinstance(error, TreepackError)
    assert error.path == "tree[0]"


@pytest.mark.parametrize("name", ["gzip", "", "LZ4"])
def test_an_unknown_compression(name):
    with pytest.raises(ValueError, match=r"lz4.*zstd"):
        pack(1, compress=name)
