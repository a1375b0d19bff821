"""attrs classes, msgspec's structs and pydantic's models follow the rules of dataclasses."""

import gc
import weakref

import attrs
import msgspec
import pydantic
import pytest

import treepack
from support import models
from support.roundtrip import refusal
from treepack import UnpackError, pack, unpack, view

each_model = pytest.mark.parametrize("make", models.MAKERS.values(), ids=models.MAKERS)


@each_model
@pytest.mark.parametrize("count", [1, 50])
def test_they_come_back_equal_without_their_constructors(make, count):
    rows = [make(n, str(n)) for n in range(count)]
    back = unpack(pack(rows), trusted=True)
    gc.collect()
    assert back == rows and repr(back) == repr(rows)


@each_model
def test_they_are_built_only_if_registered_or_trusted(make):
    with pytest.raises(UnpackError, match="not registered.*trusted=True"):
        unpack(pack(make(1, 2)))
    assert len(view(pack(make(1, 2)))) >= 1


def test_what_pydantic_keeps_beside_the_fields():
    unset, opened = unpack(pack([models.Model(x=1), models.opened(1, 2)]), trusted=True)
    assert unset.model_dump(exclude_unset=True) == {"x": 1}
    assert (opened.model_fields_set, opened.model_extra) == ({"x", "more"}, {"more": 2})
    assert opened._secret == 2


@pytest.mark.parametrize("cls", [models.Cached, models.Untracked])
def test_caches_are_left_behind(cls):
    value = cls("a")
    before = pack(value)
    assert hash(value) and getattr(value, "pair", True) and pack(value) == before
    back = unpack(pack({value: 1}), trusted=True)
    assert back[cls("a")] == 1


def test_a_struct_is_freed():
    back = unpack(pack([models.Roomy(n) for n in range(9)]), trusted=True)
    back[0].y.append(back[0])
    gone = weakref.ref(back[0])
    del back
    gc.collect()
    assert gone() is None


def test_refusals_have_paths():
    assert refusal([models.Struct(1, print)]).path == "tree[0].y"
    assert refusal([models.Model(x=print)]).path == "tree[0].x"
    assert refusal([models.Slotted(1, print)]).path == "tree[0]._y"
    refusal(models.Model.model_construct(), "no value for its field 'x'")
    for value in models.Roomy(1), models.Classic(1):
        value.note = 1
        refusal(value, "beyond its fields")


VERSIONS = {
    "attrs": lambda **fields: attrs.make_class(
        "Row", {name: attrs.field(default=it) for name, it in fields.items()}
    ),
    "msgspec": lambda **fields: msgspec.defstruct(
        "Row", [(name, int, it) for name, it in fields.items()]
    ),
    "pydantic": lambda **fields: pydantic.create_model(
        "Row", **{name: (int, it) for name, it in fields.items()}
    ),
}


@pytest.mark.parametrize("library", VERSIONS)
def test_a_class_can_gain_fields_but_not_lose_them(library):
    def version(**fields):
        return treepack.register(VERSIONS[library](**fields), name=f"models.{library}")

    frame = pack(version(x=0)(x=1))
    version(y=2, x=0)
    assert (unpack(frame).x, unpack(frame).y) == (1, 2)
    version(y=2)
    with pytest.raises(UnpackError, match="field 'x'"):
        unpack(frame)


def test_own_hooks_win():
    @attrs.define
    class Hooked:
        x: int

    treepack.register(Hooked, encode=lambda it: it.x, decode=lambda x: Hooked(x + 1))
    assert unpack(pack(Hooked(1))) == Hooked(2)
