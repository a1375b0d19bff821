"""Dataclasses, named tuples and enums, which need no hooks."""

import collections
import dataclasses
import enum
import functools
import subprocess
import sys
import types
import typing
from dataclasses import dataclass, field

import numpy as np
import pytest

from support.roundtrip import refusal, round_trip, round_trip_everywhere
from treepack import UnpackError, pack, register, unpack


@dataclass
class Stranger:
    value: int

    @dataclass
    class Nested:
        value: int


class StrangerRow(typing.NamedTuple):
    value: int


class StrangerKind(enum.Enum):
    ONE = 1


STRANGERS = [Stranger(1), Stranger.Nested(1), StrangerRow(1), StrangerKind.ONE]


def dataclass_named(name, *fields, **options):
    """Calling this again with one name is a new version of the class."""
    return register(dataclasses.make_dataclass(name, fields, **options), name=f"classes.{name}")


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("slots", [False, True])
def test_dataclasses(slots, frozen):
    cls = dataclass_named("Sample", "tokens", "label", slots=slots, frozen=frozen)
    round_trip_everywhere(cls(np.arange(3), cls([], None)))
    round_trip_everywhere(dataclass_named("Empty", slots=slots, frozen=frozen)())


@pytest.mark.parametrize("base_slots", [False, True])
@pytest.mark.parametrize("slots", [False, True])
def test_inherited_fields(slots, base_slots):
    base = dataclass_named("Base", "first", slots=base_slots)
    child = dataclass_named("Child", "second", bases=(base,), slots=slots)
    round_trip([child(1, 2), base(3)])


def test_no_code_of_the_class_converts_a_value_twice():
    @register
    @dataclass
    class Doubling:
        by_init: int
        by_setattr: int
        seed: dataclasses.InitVar[int]
        constant: typing.ClassVar[int] = 1

        def __post_init__(self, seed):
            self.by_init *= seed

        def __setattr__(self, name, value):
            super().__setattr__(name, value * 2)

    round_trip(Doubling(1, 1, 3))


def test_fields_that_init_does_not_set():
    @register
    @dataclass
    class Late:
        result: int = field(init=False)
        count: int = field(init=False, default=0)

    late = Late()
    refusal(late, "no value for its field 'result'")
    late.result = 5
    round_trip(late)


def test_the_order_of_assignment_does_not_change_the_frame():
    cls = dataclass_named("Ordered", "a", "b")
    reassigned = cls(0, 2)
    del reassigned.a
    reassigned.a = 1
    assert pack(reassigned) == pack(cls(1, 2))


def test_an_attribute_beyond_the_fields_is_refused():
    value = Stranger(1)
    value.note = "kept nowhere"
    assert refusal([Stranger(0), value], "'note'.*fields.*hooks").path == "tree[1]"


def test_a_slot_beyond_the_fields_is_refused_once_it_is_set():
    class Base:
        __slots__ = ("note",)

    value = dataclass_named("Slotted", "a", bases=(Base,), slots=True)(1)
    round_trip(value)
    value.note = 1
    refusal(value, "'note'")


def test_caches_and_type_arguments_are_not_part_of_the_value():
    @register
    @dataclass
    class Cached(typing.Generic[typing.AnyStr]):
        text: typing.AnyStr

        @functools.cached_property
        def upper(self):
            return self.text.upper()

    value = Cached[str]("a")
    assert value.upper == "A"
    assert vars(round_trip(value)) == {"text": "a"}


@pytest.mark.parametrize("base", [dict, list, Exception, collections.deque, float])
def test_a_dataclass_that_is_also_a_builtin_is_refused(base):
    refusal(dataclasses.make_dataclass("Both", [], bases=(base,))(), f"also a .*{base.__name__}")


@pytest.mark.parametrize("slots", [False, True])
def test_a_newer_class_fills_in_its_defaults(slots):
    older = dataclass_named("Versioned", "a", "b")
    frame = pack([older(0, 2), older(1, 2)])
    added = ("c", int, 3), ("d", list, field(default_factory=list))
    newer = dataclass_named("Versioned", "b", "a", *added, slots=slots)
    first, second = unpack(frame)
    assert (first, second) == (newer(2, 0), newer(2, 1))
    assert first.d is not second.d


@pytest.mark.parametrize(
    ("fields", "message"),
    [(["a"], "field 'b' that .*Changed lacks"), (["a", "b", "c"], "lacks the field 'c'.*default")],
)
def test_unknown_and_missing_fields_raise(fields, message):
    frame = pack({"rows": [dataclass_named("Changed", "a", "b")(1, 2)]})
    dataclass_named("Changed", *fields)
    with pytest.raises(UnpackError, match=message) as caught:
        unpack(frame)
    assert caught.value.path == 'tree["rows"][0]'


def test_named_tuples():
    @register
    class Scaled(collections.namedtuple("Scaled", "x y")):
        def __new__(cls, x, y):
            return super().__new__(cls, x * 2, y)

    round_trip_everywhere(Scaled(1, [2]))
    round_trip_everywhere(register(collections.namedtuple("Nothing", ""))())
    value = Scaled(1, 2)
    value.note = 3
    refusal(value, "'note'")


def test_a_named_tuple_of_the_wrong_length_is_refused():
    refusal(tuple.__new__(StrangerRow, (1, 2)), "one item for each field")


def test_named_tuple_fields_are_matched_by_name():
    frame = pack(register(collections.namedtuple("Row", "a b"))(1, 2))
    newer = register(collections.namedtuple("Row", "b a c", defaults=[3]))
    assert unpack(frame) == newer(a=1, b=2, c=3)
    register(collections.namedtuple("Row", "a"))
    with pytest.raises(UnpackError, match="field 'b'"):
        unpack(frame)


@pytest.mark.parametrize(
    ("base", "values"),
    [(enum.Enum, [object(), [1], None]), (enum.IntEnum, [0, 1, 1]), (enum.StrEnum, "abc")],
)
def test_enums(base, values):
    members = list(register(base("Kind", dict(zip("ABC", values, strict=True)))))
    round_trip_everywhere(members[0])
    assert all(a is b for a, b in zip(unpack(pack(members)), members, strict=True))


def test_enum_members_are_matched_by_name():
    frame = pack(register(enum.Enum("Level", {"LOW": 1, "HIGH": 2})).HIGH)
    newer = register(enum.Enum("Level", {"HIGH": 1}))
    assert unpack(frame) is newer.HIGH
    register(enum.Enum("Level", {"LOW": 2}))
    with pytest.raises(UnpackError, match="no member 'HIGH'"):
        unpack(frame)


def test_a_member_made_up_on_demand_is_refused():
    class Open(enum.IntEnum):
        KNOWN = 1

        @classmethod
        def _missing_(cls, value):
            member = int.__new__(cls, value)
            member._name_, member._value_ = "KNOWN", value
            return member

    refusal(Open(5), "not one of the enum's members")


@pytest.mark.parametrize("base", [enum.Flag, enum.IntFlag])
def test_flags(base):
    cls = register(base("Bits", {"A": 1, "B": 2, "FAR": 2**70}))
    round_trip([cls(0), cls.A, cls.A | cls.FAR, ~cls.A])


@pytest.mark.parametrize("boundary", [enum.STRICT, enum.CONFORM, enum.EJECT])
def test_a_flag_never_loses_a_bit(boundary):
    frame = pack(register(enum.Flag("Mode", "A B"))(3))
    register(enum.Flag("Mode", "A", boundary=boundary))
    with pytest.raises(UnpackError, match="Mode"):
        unpack(frame)


@pytest.mark.parametrize("value", STRANGERS, ids=repr)
def test_an_unregistered_class_needs_trust(value):
    round_trip([value], trusted=True)
    name = f"{__name__}:{type(value).__qualname__}"
    with pytest.raises(UnpackError, match=f"{name}.*register.*trusted=True") as caught:
        unpack(pack({"a": value}))
    assert caught.value.path == 'tree["a"]'


def frame_naming(module, qualname):
    """A frame whose sender had a dataclass of this name. Pack before the name means anything."""
    cls = dataclasses.make_dataclass("Any", ["value"])
    cls.__module__, cls.__qualname__ = module, qualname
    return pack(cls(1))


@pytest.mark.parametrize(
    ("module", "qualname"),
    [("subprocess", "Popen"), ("os", "getcwd"), ("os", "path.sep"), ("this", "s"), ("", "")],
)
def test_trust_finds_only_those_three_kinds_and_imports_nothing(module, qualname):
    with pytest.raises(UnpackError, match="no such class"):
        unpack(frame_naming(module, qualname), trusted=True)
    assert "this" not in sys.modules


def test_trust_does_not_wake_a_lazy_module(monkeypatch):
    frame, asked = frame_naming("lazy_module", "Thing"), []
    module = types.ModuleType("lazy_module")
    module.__getattr__ = asked.append
    monkeypatch.setitem(sys.modules, "lazy_module", module)
    with pytest.raises(UnpackError, match="no such class"):
        unpack(frame, trusted=True)
    assert not asked


def test_a_class_of_another_kind_is_not_built(monkeypatch):
    frame = pack(Stranger(1))
    monkeypatch.setattr(sys.modules[__name__], "Stranger", StrangerRow)
    with pytest.raises(UnpackError, match=r"dataclass.*named tuple"):
        unpack(frame, trusted=True)


def test_an_instance_of_a_replaced_class_is_refused(monkeypatch):
    stale = Stranger(1)
    pack(stale)
    newer = dataclasses.make_dataclass("Stranger", ["value"])
    monkeypatch.setattr(sys.modules[__name__], "Stranger", newer)
    refusal(stale, "stands for another class")


SPAWNING_SCRIPT = """
import dataclasses, multiprocessing, treepack

@treepack.register
@dataclasses.dataclass
class Registered:
    value: int

@dataclasses.dataclass
class Trusted:
    value: int

def echo(frame):
    return treepack.pack(treepack.unpack(frame, trusted=True))

if __name__ == "__main__":
    tree = [Registered(1), Trusted(2)]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(echo, [treepack.pack(tree)]) == treepack.pack(tree)
"""


def test_classes_of_the_main_script_cross_a_spawn(tmp_path):
    (tmp_path / "main.py").write_text(SPAWNING_SCRIPT)
    subprocess.run([sys.executable, tmp_path / "main.py"], check=True)
