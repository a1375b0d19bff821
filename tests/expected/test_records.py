"""`type=` with records: matching by fields, the class's own checks, and what may be built."""

from __future__ import annotations

import dataclasses
import datetime as dt
import enum
import subprocess
import sys
from dataclasses import InitVar, dataclass, field
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, NotRequired, TypedDict, TypeVar

import attrs
import msgspec
import numpy as np
import pydantic
import pytest
import typing_extensions

import treepack
from expected.checking import assert_fits, assert_refused
from format.craft import Craft
from treepack import Array, UnpackError, pack, unpack

T = TypeVar("T")


@dataclass
class Plain:
    name: str
    size: int = 3


class Tuple(NamedTuple):
    name: str
    size: int = 3


@attrs.define
class Attrs:
    name: str
    size: int = attrs.field(default=3, validator=attrs.validators.ge(1))


class Struct(msgspec.Struct):
    name: str
    size: Annotated[int, msgspec.Meta(ge=1)] = 3


class Model(pydantic.BaseModel):
    name: str
    size: int = pydantic.Field(3, ge=1, alias="Size")
    model_config = pydantic.ConfigDict(populate_by_name=True)


@dataclass
class Checked:
    name: str
    size: int = 3

    def __post_init__(self):
        if self.size < 1:
            raise ValueError("size is too small")


@pydantic.dataclasses.dataclass
class Validated:
    name: str
    size: Annotated[int, pydantic.Field(ge=1)] = 3


class Entry(TypedDict):
    name: str
    size: NotRequired[int]


CLASSES = [Plain, Tuple, Attrs, Struct, Model, Checked, Validated]


@pytest.mark.parametrize("sender", [*CLASSES, dict])
@pytest.mark.parametrize("receiver", [*CLASSES, Entry])
def test_any_record_serves_for_any_other(sender, receiver):
    for size in 3, 4:
        assert_fits(receiver, sender(name="a", size=size), receiver(name="a", size=size))


@dataclass
class Newer:
    size: int = 9
    when: Any = None
    name: str = "new"


@pytest.mark.parametrize("cls", [*CLASSES, Entry])
def test_either_end_can_gain_a_field(cls):
    assert_fits(cls, {"name": "a"}, cls(name="a"))
    # The sender's defaults are the values that it sent.
    assert_fits(cls, Newer(when=[Plain("b"), np.eye(2), dt.UTC]), cls(size=9, name="new"))
    varied = [{"name": "a", f"key {it}": it} for it in range(200)]
    assert unpack(pack(varied), type=list[cls]) == [cls(name="a")] * 200


@pytest.mark.parametrize("cls", [*CLASSES, Entry])
def test_a_field_that_is_missing_or_of_another_type(cls):
    good = {"name": "a", "size": 1}
    assert_refused(cls, good, good | {"size": "1"}, '["size"]: expected int, found str')
    assert_refused(cls, Plain("a"), Plain("a", 1.5), ".size: expected int, found float")
    with pytest.raises(UnpackError, match="field 'name'"):
        unpack(pack({"size": 1}), type=cls)
    # A row leaves out a None, as if it were the default of a field that has none.
    with pytest.raises(UnpackError, match="expected str, found None in the field 'name'"):
        unpack(pack(Plain(None)), type=cls)


@pytest.mark.parametrize("cls", [Attrs, Struct, Model, Checked, Validated])
def test_the_own_checks_of_a_class_run(cls):
    assert_refused(cls, Plain("a"), Plain("a", -(10**9)), "")


@dataclass(frozen=True)
class Computed:
    side: int
    area: int = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "area", self.side**2)


def test_post_init_has_the_last_word():
    for sent in {"side": 3}, {"side": 3, "area": -1}:
        assert_fits(Computed, sent, Computed(3))


@pytest.mark.parametrize("decorate", [dataclass, pydantic.dataclasses.dataclass])
def test_an_init_var_is_refused_since_its_default_would_give_another_value(decorate):
    @decorate
    class Scaled:
        side: int
        scale: InitVar[int] = 2

        def __post_init__(self, scale):
            self.side *= scale

    with pytest.raises(TypeError, match=r"InitVar Scaled\.scale"):
        unpack(pack(Scaled(1, 5)), type=Scaled)


@dataclass
class Outer:
    @dataclass
    class Plain:
        count: int

    Counts = list[int]
    inner: Plain
    counts: Counts


class Logging:
    log: NotImported  # noqa: F821


@dataclass
class Derived(Outer, Logging):
    Counts = str
    shared: ClassVar[NotImported]  # noqa: F821
    other: Plain


def test_a_name_is_looked_up_where_its_field_was_declared_and_only_for_fields():
    sent = {"inner": {"count": 1}, "counts": [2], "other": {"name": "a"}}
    assert_fits(Derived, sent, Derived(Outer.Plain(1), [2], Plain("a")))


Key = typing_extensions.TypeVar("Key", default=int)
Value = typing_extensions.TypeVar("Value", default=Key)
Text = TypeVar("Text", bound=str)


@dataclass
class Entry(Generic[Text, Key, Value]):
    label: Text
    key: Key
    value: Value


def test_a_type_variable_with_no_argument_takes_its_default_or_its_bound():
    good = Entry("a", 1, 2)
    assert_refused(Entry, good, Entry(0, 1, 2), ".label: expected str")
    assert_refused(Entry, good, Entry("a", "b", 2), ".key: expected int")
    assert_refused(Entry, good, Entry("a", 1, "c"), ".value: expected int")
    assert_refused(
        Entry[str, str], Entry("a", "b", "c"), Entry("a", "b", 2), ".value: expected str"
    )


class Rich(pydantic.BaseModel, extra="allow", arbitrary_types_allowed=True):
    at: dt.datetime
    url: pydantic.HttpUrl | None = None
    pixels: Annotated[np.ndarray, Array("u1")] | None = None


def test_a_model_keeps_its_zone_extras_and_set_fields():
    model = Rich(at="2026-01-01T00:00+01:00", url="http://127.0.0.1/a", more=1)
    back = unpack(pack(model), type=Rich)
    assert (back, back.model_fields_set) == (model, {"at", "url", "more"})
    with pytest.raises(UnpackError, match="pixels.*found str"):
        unpack(pack(Rich.model_construct(at=model.at, pixels="a")), type=Rich)


def test_in_a_union_the_stored_name_chooses():
    union = Plain | Tuple | dict[str, int] | None
    trees = [Plain("a"), Tuple("b"), {"size": 1}, None]
    for count in 1, 100:
        assert_fits(list[union], trees * count)
    elsewhere = dataclasses.make_dataclass("Tuple", ["name"])
    elsewhere.__module__ = "client"
    assert_fits(union, elsewhere("a"), Tuple("a"))
    assert_refused(
        union, None, Attrs("a"), ": expected Plain | Tuple | dict[str, int] | None, found"
    )
    assert_refused(Plain | Tuple, Plain("a"), {"name": "a"}, ": expected Plain | Tuple, found dict")


def test_a_later_registration_names_a_class_in_a_union():
    cls = dataclasses.make_dataclass("Renamed", [("a", int)])
    assert unpack(pack(cls(1)), type=cls | Plain) == cls(1)
    treepack.register(cls, name="expected.version 2")
    assert unpack(pack(cls(1)), type=cls | Plain) == cls(1)


@dataclass
class Box(Generic[T]):
    item: T


@dataclass
class Labelled(Box[str], Generic[T]):
    more: list[T]


Json = int | list["Json"] | dict[str, "Json"]


@dataclass
class Tree:
    children: list[Tree]
    data: Json = 0


@dataclass
class Endless(Generic[T]):
    inner: Endless[list[T]] | None


def test_generic_and_recursive_types():
    assert_fits(Labelled[int], Labelled("a", [1]))
    assert_refused(Labelled[int], Labelled("a", []), Labelled(1, []), ".item: expected str")
    assert_refused(Box[Box[int]], Box(Box(1)), Box(Box("a")), ".item.item: expected int")
    tree = Tree([], {"a": [1, {"b": []}]})
    for _ in range(40):
        tree = Tree([tree, Tree([])])
    assert_fits(Tree, tree)
    assert_refused(Tree, Tree([]), Tree([], [[1.5]]), ".data[0][0]: expected")
    with pytest.raises(TypeError, match="without end"):
        unpack(pack(None), type=Endless[int])


@dataclass(eq=False)
class Sample:
    image: Annotated[np.ndarray, Array("u1", ("height", "width"))]
    masks: list[Annotated[np.ndarray, Array(bool, ("height", "width"))]] | None = None


def sample(height, mask_height):
    return {"image": np.zeros((height, 2), "u1"), "masks": [np.zeros((mask_height, 2), bool)]}


def test_a_named_axis_has_one_size_within_each_record():
    assert len(unpack(pack([sample(it, it) for it in range(99)]), type=list[Sample])) == 99
    message = ": expected the axis 'height' of masks[0] to be 3, as in image, found 4"
    assert_refused(Sample, sample(1, 1), sample(3, 4), message)


def test_a_shared_object_is_checked_at_each_place():
    shared = Sample(np.zeros((1, 1), "u1"))
    frame = pack({"ignored": shared, "a": shared, "b": [shared, shared], "image": shared.image})
    fields = {"a": Sample, "b": list[Sample | None], "image": np.ndarray}
    back = unpack(frame, type=TypedDict("Same", fields))
    assert back["a"] is back["b"][0] is back["b"][1] and back["image"] is back["a"].image
    as_dict = TypedDict("AsDict", {"image": np.ndarray})  # noqa: UP013
    back = unpack(frame, type=TypedDict("Mixed", fields | {"b": list[as_dict]}))
    assert (type(back["a"]), type(back["b"][1])) == (Sample, dict)
    for wrong in {"b": list[Plain]}, {"image": Annotated[np.ndarray, Array("f4")]}:
        with pytest.raises(UnpackError, match="expected"):
            unpack(frame, type=TypedDict("Wrong", fields | wrong))


Nested = Annotated[np.ndarray, Array(shape=("n",))] | list["Nested"]


@dataclass
class WithAxes:
    x: Nested


class Cube(pydantic.BaseModel):
    x: list[list[list[list[int]]]]


@pytest.mark.parametrize("cls", [WithAxes, Cube])
def test_a_check_that_visits_shared_values_is_charged_for_them(cls):
    craft = Craft()
    lists = craft.custom(0, "shared", craft.list(craft.ints(0, 0), 0))
    for _ in range(3):
        lists = craft.custom(0, "shared", craft.list(craft.references(lists, 500), 500))
    frame = craft.frame(craft.column("record", 1, 1, craft.text("x"), lists))
    assert len(unpack(frame, max_size=1 << 20)["x"]) == 500
    with pytest.raises(UnpackError, match="max_size"):
        unpack(frame, type=cls, max_size=1 << 20)


@dataclass
class Narrow:
    item: str


@dataclass
class Both(Narrow, Box[int]):
    count: Annotated[int, pydantic.Field(gt=0)] = 1


class Page(pydantic.BaseModel, Generic[T]):
    item: T


@dataclass
class Book(Generic[T]):
    page: Page[T]


def test_fields_that_are_inherited_generic_or_constrained():
    assert_refused(Both, Both("a"), Both(1), ".item: expected str")
    assert_refused(Both, Both("a"), Both("a", 0), ".count: Input should be greater than 0")
    good, bad = {"page": {"item": 1}}, {"page": {"item": "a"}}
    assert_refused(Book[int], good, bad, '["page"]["item"]: expected int')


@attrs.define
class Late:
    a: int
    b: int = attrs.Factory(lambda self: self.a + 1, takes_self=True)
    c: int = attrs.field(init=False)

    def __attrs_post_init__(self):
        self.c = self.b + 1


class Stop(msgspec.Struct, tag=True):
    pass


class Move(msgspec.Struct, tag="move", rename="camel"):
    max_speed: float = 1.0


class Limits(pydantic.BaseModel):
    max_speed: float = pydantic.Field(1.0, validation_alias=pydantic.AliasChoices("maxSpeed", "v"))


def test_a_tagged_struct_takes_no_other_class():
    assert_fits(Move | None, Move(2.0))
    assert_fits(Move, {"type": "move", "max_speed": 2.0}, Move(2.0))
    assert_refused(Move | None, Move(), Stop(), ": expected Move | None, found the record")
    assert_refused(
        Move, {"type": "move"}, {"type": "Stop"}, """["type"]: expected Literal['move']"""
    )


@pytest.mark.parametrize("cls", [Move, Limits])
def test_a_field_is_found_under_its_alias(cls):
    for count in 1, 200:
        records = unpack(pack([{"maxSpeed": 0.5}] * count), type=list[cls])
        assert [record.max_speed for record in records] == [0.5] * count
    assert_refused(cls, {}, {"maxSpeed": "fast"}, '["maxSpeed"]: expected float')
    with pytest.raises(UnpackError, match="two values for its field 'max_speed'"):
        unpack(pack({"maxSpeed": 0.5, "max_speed": 2.0}), type=cls)


def test_pydantic_s_json_value():
    model = pydantic.create_model("Tool", arguments=(pydantic.JsonValue, ...))
    arguments = {"a": [1, 2.5, None, True, {"b": "c"}]}
    assert_fits(model, {"arguments": arguments}, model(arguments=arguments))
    assert_refused(model, {"arguments": 1}, {"arguments": b"1"}, '["arguments"]: expected')


class OwnInit(pydantic.BaseModel):
    x: int = pydantic.Field(alias="X")

    def __init__(self, **fields):
        super().__init__(**fields)


Mode = enum.Enum("Mode", {"FAST": "fast"})


class ByValue(pydantic.BaseModel, use_enum_values=True):
    modes: list[Mode] | None


class Encoded(pydantic.BaseModel):
    data: pydantic.Base64Bytes


def test_classes_that_do_more_as_they_are_built():
    assert_fits(Late, {"a": 1}, Late(1))
    assert_fits(OwnInit, OwnInit(X=1))
    assert_fits(ByValue, ByValue(modes=[Mode.FAST]))
    with pytest.raises(TypeError, match="stores decoded"):
        unpack(pack(None), type=Encoded)


STRANGER = """
import sys, treepack, typing
from pathlib import Path

OWN = "ml_dtypes", "treepack._arrays", "treepack._libraries.cupy"
frames = [path.read_bytes() for path in Path("golden/frames").glob("*.tpk")]
types = typing.Any, typing.TypedDict("Nothing", {})
for annotation in types:
    treepack.unpack(treepack.pack({"a": 1j}), type=annotation)
modules = set(sys.modules)
for frame in frames:
    for annotation in types:
        try:
            treepack.unpack(frame, type=annotation, trusted=True, allow_pickle=True)
        except treepack.UnpackError:
            pass
print(len(frames), *(it for it in sys.modules.keys() - modules if not it.startswith(OWN)))
"""


def test_no_stored_frame_imports_what_the_type_does_not_name(pytestconfig):
    folder, command = pytestconfig.rootpath / "tests", [sys.executable, "-c", STRANGER]
    count, *imported = subprocess.check_output(command, cwd=folder, text=True).split()
    assert int(count) > 30 and imported == []
