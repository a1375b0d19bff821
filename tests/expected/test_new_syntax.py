"""`type=` with the `type` statements and type parameters of Python 3.12."""

import sys
import types

import numpy as np
import pytest

from expected.checking import assert_fits, assert_refused
from treepack import pack, unpack

pytestmark = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs Python 3.12")

SOURCE = """
from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypedDict
import numpy as np
from treepack import Array

type Json = None | int | str | list[Json] | dict[str, Json]
type Pair[T] = tuple[T, T]
type Swapped[K, V] = dict[V, K]
type Same[T] = T
type Nested[T] = T | list[Nested[T]]
type Mask = Annotated[np.ndarray, Array(bool, (None,))]
type Undefined = list[Missing]
type Endless = Endless | int

@dataclass
class Box[T]:
    item: T

@dataclass
class Labelled[L](Box[Pair[int]]):
    label: L

@dataclass
class Crate[T: str](Box[list[T]]):
    note: T

class Page[T](TypedDict):
    rows: list[T]

class Book[U](Page[int]):
    title: U

class Point[T](NamedTuple):
    x: T

@dataclass
class Grid[T]:
    type Row = list[T]
    row: Row

@dataclass
class Many[*Ts]:
    items: tuple[*Ts]
"""


@pytest.fixture(params=["", "from __future__ import annotations"], ids=["objects", "strings"])
def names(request, monkeypatch):
    monkeypatch.setitem(sys.modules, "new_syntax", module := types.ModuleType("new_syntax"))
    exec(request.param + SOURCE, vars(module))
    return vars(module) | {"MASK": np.ones(2, bool)}


@pytest.mark.parametrize(
    ("annotation", "good", "bad", "message"),
    [
        ("Json", "{'a': [1, None]}", "{'a': [1.5]}", '["a"][0]: expected Json'),
        ("Pair[int]", "1, 2", "1, 'a'", "[1]: expected int"),
        ("Swapped[int, str]", "{'a': 1}", "{'a': 'b'}", '["a"]: expected int'),
        ("Same[int]", "1", "'a'", ": expected Same[int]"),
        ("Nested[int]", "[1, [2]]", "[1, ['a']]", "[1][0]: expected Nested[int]"),
        ("Mask | None", "MASK", "np.ones(2)", ": expected Mask | None"),
        ("Box[int]", "Box(1)", "Box('a')", ".item: expected int"),
        ("Labelled[str]", "Labelled((1, 2), 'a')", "Labelled((1, 2), 3)", ".label: expected str"),
        ("Crate", "Crate(['a'], 'b')", "Crate([1], 'b')", ".item[0]: expected"),
        ("Page[int]", "{'rows': [1]}", "{'rows': ['a']}", '["rows"][0]: expected int'),
        ("Book[str]", "dict(rows=[1], title='')", "dict(rows=[''], title='')", '["rows"][0]: '),
        ("Point[int]", "Point(1)", "Point('a')", ".x: expected int"),
    ],
)
def test_aliases_and_parameters(names, annotation, good, bad, message):
    annotation, good, bad = (eval(text, names) for text in (annotation, good, bad))
    assert_fits(annotation, good)
    assert_refused(annotation, good, bad, message)


@pytest.mark.skipif(sys.version_info < (3, 13), reason="needs Python 3.13")
def test_an_alias_s_parameter_takes_its_default(names):
    exec("type Table[K, V = int] = dict[K, V]", names)
    assert_refused(names["Table"][str], {"a": 1}, {"a": "b"}, '["a"]: expected int')


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        ("Undefined", "Missing"),
        ("Endless", "without end"),
        ("Grid[int]", "the alias Row uses T"),
        ("Many[int, str]", "not a plain TypeVar"),
    ],
)
def test_what_could_not_be_checked_is_a_type_error(names, annotation, cause):
    with pytest.raises(TypeError, match=cause):
        unpack(pack(1), type=eval(annotation, names))
