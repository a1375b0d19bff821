"""A record in a row leaves out its defaults, and still comes back exactly."""

import collections

import pytest

from support.compare import assert_same
from support.roundtrip import refusal, round_trip
from support.rows import add_many, around, record_class
from treepack import UnpackError, pack, unpack, view


def test_a_path_names_the_right_field_when_defaults_are_left_out():
    cls = record_class("Sparse", a=0, b=0, c=0, d=0)
    assert refusal(cls(b=1, d=object())).path == "tree.d"
    with pytest.raises(UnpackError, match="UTF-8") as caught:
        unpack(pack(cls(b=1, d="needle")).replace(b"needle", b"nee\xffle"))
    assert caught.value.path == "tree.d"


def test_defaults_are_left_out():
    cls = record_class("Verbose", id=0, note="a long default " * 4, ratio=0.5, tags=list)
    # These equal the defaults, and are other objects.
    records = [cls(index, "".join(["a long default "] * 4), float("0.5")) for index in range(20)]
    assert len(pack(records)) < len(pack(records[:1])) + 8 * len(records)
    assert pack(records) == pack([cls(index) for index in range(20)])
    round_trip(records)


LOOKALIKES = [
    *(None, False, True, 0, 1, 0.0, -0.0, 1.0, float("nan"), 2**64, 2**64 + 1, "", "a", "é"),
    *(b"", b"a", bytearray(), (), [], set(), frozenset(), {}, [0], collections.OrderedDict()),
]


@pytest.mark.parametrize("default", LOOKALIKES, ids=ascii)
def test_only_the_very_default_is_left_out(default):
    is_mutable = type(default).__hash__ is None
    factory = default.copy if is_mutable and default else type(default)
    cls = record_class("Lookalike", value=factory if is_mutable else default)
    for value in LOOKALIKES:
        round_trip(cls(value))


@pytest.mark.parametrize("factory", [list, set, dict])
@pytest.mark.parametrize("class_changes", [False, True])
def test_each_instance_gets_its_own_empty_container(factory, class_changes):
    cls = record_class("Holder", items=factory)
    frame = pack([cls(), cls()])
    if class_changes:
        record_class("Holder", items=None, added=0)
    records = unpack(frame) + unpack(frame)
    assert len({id(record.items) for record in records}) == 4
    add_many(records[0].items)
    assert_same([record.items for record in unpack(frame)], [factory(), factory()])


@pytest.mark.parametrize(
    "reader",
    [
        {"rate": 0.25, "name": "new", "tags": None},
        {"rate": -0.0, "name": "old", "tags": list},
        {"rate": 0.0, "name": "old", "tags": set},
        {"tags": list, "name": "old", "rate": 0.0},
        {"added": 7, "rate": 0.0, "name": "old", "tags": list},
    ],
)
def test_a_changed_class_reads_the_values_that_were_written(reader):
    older = record_class("Evolving", rate=0.0, name="old", tags=list)
    frame = pack([older(), older(name="set")])
    assert unpack(frame) == [older(), older(name="set")]
    newer = record_class("Evolving", **reader)
    assert_same(unpack(frame), [newer(rate=0.0, name=name, tags=[]) for name in ("old", "set")])


@pytest.mark.parametrize("width", [0, 1, *around(64, 256, 1024)])
def test_records_of_every_width(width):
    names = [f"field{index}" for index in range(width)]
    cls = record_class("Wide", **dict.fromkeys(names, 0))
    records = [cls(), cls(*range(1, width + 1)), *(cls(**{name: 9}) for name in names[-2:])]
    round_trip(records)
    assert [dict(lazy) for lazy in view(pack(records))] == list(map(vars, records))
    for name in names[-1:]:
        assert refusal(cls(**{name: object()})).path == f"tree.{name}"


def test_many_classes_in_one_frame():
    classes = [record_class(f"Class{index}", value=index, other=None) for index in range(40)]
    round_trip([cls(other=turn) for turn in range(3) for cls in classes])


def test_a_view_shows_defaults_without_the_class():
    cls = record_class("Known", id=0, name="none", tags=list, rate=-0.0)
    frame = pack({"record": cls(id=5)}).replace(b"Known", b"Other")
    lazy = view(frame)["record"]
    assert list(lazy) == ["id", "name", "tags", "rate"]
    assert_same(
        [lazy["id"], lazy["name"], lazy["tags"].unpack(), lazy["rate"]], [5, "none", [], -0.0]
    )
    with pytest.raises(UnpackError, match="Other"):
        unpack(frame)
