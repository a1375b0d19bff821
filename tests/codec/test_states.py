"""Decoders of built-in types, given states that `pack` never writes but a frame can hold."""

import contextlib
import itertools
import sys

import numpy as np
import pytest

from support.states import class_of_kind
from support.strategies import object_array
from treepack import UnpackError, pack, unpack
from treepack._types import built_in, table
from treepack._types.kind import CONTAINER, VALUE, Kind


@pytest.fixture
def forge():
    """Makes an object that packs as the built-in type `name`, with any state."""

    def make(flavor, name, state):
        kind = Kind(flavor, name, lambda rows: [state] * len(rows))
        if flavor == CONTAINER:
            kind = Kind.per_object(flavor, name, lambda _: state[0], None, extra=lambda _: state[1])
        return stack.enter_context(class_of_kind(kind))()

    with contextlib.ExitStack() as stack:
        yield make


def fields(shape=(1,), names=("a", "b"), offsets=(0, 8), itemsize=16, arrays=None):
    arrays = arrays or [object_array([None]), np.ones(1, "i8")]
    return shape, False, (list(names), [None] * len(names), list(offsets), itemsize, False), arrays


def exponential_text():
    tree = object_array([0])
    for _ in range(60):
        tree = object_array([tree, tree])
    return tree


BAD_VALUES = [
    ("complex", ("1", "2")),
    ("range", (0, 1, 0)),
    ("range", (0, 3**300_000, 3**150_000)),
    ("date", 0),
    ("date", True),
    ("time", (25, 0, 0, 0, 0, None)),
    ("datetime", (b"\x07\xe8\x0d\x01\0\0\0\0\0\0", None, 1, 0, 0, 0, 0, 0, None)),
    ("datetime", (2024, 1, 1, 0, 0, 0, 0, 2, None)),
    ("timedelta", (0.5, 0, 0)),
    ("timezone", (3600,)),
    *(
        ("ZoneInfo", key)
        for key in ["../UTC", "/UTC", "zone.tab", "localtime", "Europe", "No/Such"]
    ),
    ("Decimal", "one"),
    ("Decimal", 10**5000),
    ("UUID", (b"short", None)),
    ("UUID", (bytes(16), 5)),
    ("PurePosixPath", ["a"]),
    ("PosixPath" if sys.platform == "win32" else "WindowsPath", "a"),
    ("numpy.bytes_", 10**12),
    ("numpy.str_", exponential_text()),
    ("numpy.void", np.zeros(2, "i4,O")),
    ("numpy.MaskedArray", (np.zeros(3), np.zeros(1, bool), None, False)),
    ("numpy.MaskedArray", (np.zeros(3), np.zeros(3), None, False)),
    ("numpy.MaskedArray", (np.zeros(3), None, np.zeros(2), False)),
    ("numpy.MaskedArray", (np.zeros(10**12, [("a", "V0")]), None, None, False)),
    ("numpy.strings", ((10**12,), False, {}, ["a"])),
    ("numpy.strings", ((1,), False, {}, [exponential_text()])),
    ("numpy.strings", ((1,), False, {"na_object": exponential_text()}, ["a"])),
    ("numpy.fields", fields(offsets=(0, 0))),
    ("numpy.fields", fields(offsets=(4, 0))),
    ("numpy.fields", fields(offsets=(-8, 8))),
    ("numpy.fields", fields(itemsize=12)),
    ("numpy.fields", fields(itemsize=2**31 - 1)),
    ("numpy.fields", fields(shape=(10**12,))),
    ("numpy.fields", fields(names="aa")),
    ("numpy.fields", fields(names="a")),
    ("numpy.fields", fields(arrays=[object_array([None]), np.zeros((1, 2**30), "V0")])),
    ("a type of the future", None),
]
BAD_CONTAINERS = [
    ("OrderedDict", [("a", 1)], None),
    ("Counter", "abc", None),
    *(("defaultdict", {}, name) for name in ["eval", "open", "type", "os.system", 1]),
    ("deque", [1, 2], 1),
    ("SimpleNamespace", {}, 1),
    ("numpy.objects", [1], ((10**12,), False)),
    ("numpy.objects", [1], ((-1,), False)),
    ("numpy.objects", [], ((0,) + (3**100_000,) * 60, False)),
    ("Ragged", np.zeros(3), np.array([0, 4])),
    ("Ragged", np.zeros(3), np.array([1, 3])),
    ("Ragged", np.zeros(3), np.array([0, 2, 1, 3])),
    ("Ragged", np.zeros(3), range(10**12)),
    ("Ragged", [1], np.array([0, 1])),
]
BAD_STATES = [(VALUE, *case) for case in BAD_VALUES]
BAD_STATES += [(CONTAINER, name, (content, extra)) for name, content, extra in BAD_CONTAINERS]


@pytest.mark.timeout(20)
@pytest.mark.parametrize("case", BAD_STATES, ids=lambda case: case[1])
def test_a_bad_state_is_refused(forge, case):
    frame = pack({"key": forge(*case)})
    with pytest.raises(UnpackError) as caught:
        unpack(frame)
    assert caught.value.path == 'tree["key"]'


def test_a_forged_good_state_opens(forge):
    assert unpack(pack(forge(VALUE, "numpy.fields", fields()))).tolist() == [(None, 1)]


@pytest.mark.parametrize(
    ("flavor", "name"),
    [
        (flavor, name)
        for entry in table.TABLE
        if entry.is_reserved
        for flavor, name in built_in.load(entry.kinds).by_name
        if flavor in (VALUE, CONTAINER)
    ],
)
def test_a_state_of_the_wrong_type_is_refused(forge, flavor, name):
    wrong = [1.5, bytearray(b"1"), {1}, (), [[]], (None,) * 4]
    wrong.append(np.zeros(2, "S1" if name == "memoryview" else float))
    for state in wrong if flavor == VALUE else itertools.product(wrong, [1.5, ()]):
        with pytest.raises(UnpackError):
            unpack(pack(forge(flavor, name, state)))


@pytest.mark.parametrize("name", ["Decimal", "PurePosixPath", "numpy.str_"])
def test_one_long_text_cannot_be_copied_without_limit(forge, name):
    frame = pack([forge(VALUE, name, "7" * 100_000)] * 300)
    with pytest.raises(UnpackError, match="max_size"):
        unpack(frame, max_size=25_000_000)


def test_one_large_offsets_array_cannot_be_copied_without_limit(forge):
    state = np.zeros(0), np.zeros(100_000, np.int64)
    with pytest.raises(UnpackError, match="max_size"):
        unpack(pack([forge(CONTAINER, "Ragged", state)] * 1000))
