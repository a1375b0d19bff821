"""`type=`: what fits, what is refused and with which path, and which annotations are errors."""

import collections
import datetime as dt
import enum
import io
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath, PurePosixPath
from typing import Annotated, Any, Literal, NewType, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from numpy.typing import NDArray

import treepack
from expected.checking import assert_fits, assert_refused
from treepack import Array, Ragged, UnpackError, pack, unpack
from treepack._types.expected.compiler import Compiler

ANY = "Any (a builtin, or NumPy's array or number)"


class Color(enum.Enum):
    RED = 1
    BLUE = 2


class Access(enum.Flag):
    READ = 1
    WRITE = 2


NOON = dt.datetime(2026, 1, 1, 12)
Image = Annotated[np.ndarray, Array("u1", (None, None, 3))]
Square = Annotated[np.ndarray, Array(shape=("n", "n"))]
ROWS = Ragged.from_arrays([np.zeros((2, 4), "f4"), np.zeros((3, 4), "f4")])


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (type(None), None),
        (int, 2**70),
        (int | float, 1),
        (float, np.float64(0.5)),
        (bytearray, bytearray(b"a")),
        (complex, 1j),
        (dt.datetime, NOON.replace(tzinfo=dt.UTC)),
        (dt.datetime, NOON.replace(tzinfo=ZoneInfo("Asia/Tokyo"))),
        (dt.time, dt.time(1, tzinfo=dt.timezone(dt.timedelta(hours=1), "A"))),
        (dt.date | dt.timedelta, dt.date(2026, 1, 1)),
        (tuple[Decimal, Fraction, UUID], (Decimal("1.5"), Fraction(1, 3), UUID(int=5))),
        (tuple[Path, PurePath], (Path("a"), PurePosixPath("b"))),
        (tuple[()], ()),
        (tuple[(int, str) * 40], (1, "a") * 40),
        (tuple, (1, "a")),
        (dict[tuple[int, int], frozenset[str]], {(1, 2): frozenset("ab")}),
        (dict[Literal["a", "b"], Color], {"a": Color.RED}),
        (Literal["a", 1, None, Color.RED] | Literal[Color.BLUE], Color.BLUE),
        (Color | Access, Access.READ | Access.WRITE),
        (NewType("Id", int), 5),
        (TypeVar("T", int, str), "a"),
        (Annotated[int, "a note"], 5),
        (Any, {"a": [1, {2}, np.arange(3), np.float32(1), range(3)]}),
        (Image | None, np.zeros((2, 5, 3), "u1")),
        (list[Square], [np.eye(2), np.eye(2)]),
        (NDArray[np.floating], np.zeros(2, "f2")),
        (np.int32, np.int32(1)),
        (Annotated[np.ndarray, Array(str)], np.array(["abc"])),
        (Annotated[np.ndarray, Array("M8")], np.zeros(1, "M8[s]")),
        (Annotated[np.ndarray, Array([("a", "f4")])], np.zeros(1, [("a", "f4")])),
        (Annotated[np.ndarray, Array("i8")], np.zeros(1, "q")),
        (Annotated[Ragged, Array("f4", (2, None, 4))], ROWS),
    ],
)
def test_what_fits_comes_back(annotation, value):
    assert_fits(annotation, value)


@pytest.mark.parametrize(
    ("annotation", "value", "result"),
    [
        (float, 1, 1.0),
        (list[float], list(range(20)), [float(it) for it in range(20)]),
        (dict[float, float], {1: 2}, {1.0: 2.0}),
        (Literal[1] | float, 2, 2.0),
        (dict[str, int], collections.OrderedDict(a=1), {"a": 1}),
    ],
)
def test_the_few_conversions(annotation, value, result):
    assert_fits(annotation, value, result)


@pytest.mark.parametrize(
    ("annotation", "good", "bad", "message"),
    [
        (int, 1, True, ": expected int, found bool"),
        (int, 1, 1.0, ": expected int, found float"),
        (float, 1.0, 10**400, ": OverflowError"),
        (str | None, "a", b"a", ": expected str | None, found bytes"),
        (list[int], [1], (1,), ": expected list[int], found tuple"),
        (list[str], ["a"] * 9, [*range(9)], "[0]: expected str, found int"),
        (list[int], [1] * 99, [*range(70), "a"], "[70]: expected int, found str"),
        (tuple[int, str], (1, "a"), (1, 2), "[1]: expected str, found int"),
        (tuple[int, str], (1, "a"), (1,), ": expected tuple[int, str], found a tuple of length 1"),
        (dict[str, int], {"a": 1}, {"b": 1, "c": None}, '["c"]: expected int, found None'),
        (Literal["a", 1], "a", "b", ": expected Literal['a', 1], found 'b'"),
        (Literal[1], 1, True, ": expected Literal[1], found bool"),
        (Color, Color.RED, "RED", ": expected Color, found str"),
        (dt.date, NOON.date(), NOON, ": expected date, found datetime"),
        (Any, 1, NOON, f": expected {ANY}, found datetime"),
        (Any, 1, Color.RED, f": expected {ANY}, found the enum expected.test_values:Color"),
        (np.ndarray, np.eye(1), np.array([None]), ": expected ndarray, found numpy.objects"),
        (np.ndarray, np.eye(1), np.float32(1), ": expected ndarray, found a numpy.generic"),
        (
            Image,
            np.zeros((1, 1, 3), "u1"),
            np.zeros((1, 1, 4), "u1"),
            ": expected ndarray of Array('uint8', (None, None, 3)), "
            "found a numpy.ndarray of dtype uint8 and shape (1, 1, 4)",
        ),
        (NDArray[np.floating[Any]], np.zeros(1), np.zeros(1, "i1"), ": expected"),
        (NDArray[np.float32 | np.float64], np.zeros(1), np.zeros(1, "f2"), ": expected"),
        (NDArray[TypeVar("F", bound=np.floating)], np.zeros(1), np.zeros(1, "i1"), ": expected"),
        (np.ndarray[tuple[int, Literal[2]], Any], np.eye(2), np.eye(3), ": expected"),
        (NDArray[np.float32], np.zeros(1, "f4"), np.zeros(1, ">f4"), ": expected"),
        (Annotated[Ragged, Array(shape=(None, 2, 4))], ROWS[:1], ROWS, ": expected Ragged of"),
        (Annotated[Ragged, Array("f4")], ROWS, Ragged.from_arrays([np.arange(2)]), ": expected"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_path(annotation, good, bad, message):
    assert_refused(annotation, good, bad, message)


def test_keys_and_named_axes_outside_a_record():
    with pytest.raises(UnpackError, match="expected str, found int as a key"):
        unpack(pack({1: 1}), type=dict[str, int])
    for annotation, value in (list[Square], [np.eye(2), np.eye(3)]), (Square, np.zeros((2, 3))):
        with pytest.raises(UnpackError, match="axis 'n' .* to be 2, .* found 3"):
            unpack(pack(value), type=annotation)


def test_named_axes_are_those_of_the_member_with_that_dtype():
    def array(dtype, *shape):
        return Annotated[np.ndarray, Array(dtype, shape)]

    annotation = tuple[array("f4", "n", None) | array("i8", None, "n"), array(None, "n")]
    tree = np.zeros((2, 5), "i8"), np.zeros(5)
    assert unpack(pack(tree), type=annotation)[1].shape == (5,)
    with pytest.raises(UnpackError, match="axis 'n'"):
        unpack(pack((tree[0], np.zeros(2))), type=annotation)


class A(TypedDict):
    a: int


class B(TypedDict):
    b: "Missing"  # noqa: F821


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (Sequence[int], "Sequence cannot be expected"),
        (list[Callable[[], int]], "Callable cannot be expected"),
        (object, "object cannot be expected"),
        (ValueError, "ValueError cannot be expected"),
        (np.ma.MaskedArray, "MaskedArray cannot be expected"),
        (5, "5 cannot be expected"),
        ("int", "in quotes"),
        (B, "'Missing' is not defined"),
        (dict[int], "cannot be expected"),
        (Literal[1.5j], "cannot hold a complex"),
        (Annotated[list, Array("f4")], "annotates an array"),
        (Annotated[Any, Array("f4")], "annotates an array"),
        (Annotated[NDArray[np.float32], Array("i1")], "contradicts"),
        (tuple[int, *tuple[str, ...]], "cannot be expected"),
        (list[int] | list[str], "would not say whether"),
        (A | dict[str, str], "would not say whether"),
    ],
)
def test_other_annotations_are_errors_before_a_byte_is_read(annotation, message):
    with pytest.raises(TypeError, match=message):
        treepack.read(stream := io.BytesIO(pack(1)), type=annotation)
    assert stream.tell() == 0


@pytest.mark.parametrize(
    "arguments", [("no such",), (object,), (None, 3), (None, (-1,)), (None, (1.5,))]
)
def test_a_bad_array_is_an_error(arguments):
    with pytest.raises((TypeError, ValueError)):
        Array(*arguments)


def test_every_call_that_unpacks_takes_it(tmp_path):
    treepack.save([{"a": 1, "b": 2}], path := tmp_path / "file")
    frame, options = path.read_bytes(), {"type": list[A]}
    with treepack.Channel() as channel:
        channel.put(treepack.unpack(frame))
        received = channel.get(**options)
    results = [
        treepack.load(path, **options),
        treepack.unpack_parts([frame[:70], frame[70:]], **options),
        treepack.view(path).unpack(**options),
        *treepack.iter_read(io.BytesIO(frame), **options),
        list(data := treepack.Dataset(path, type=A)),
        [data[0]],
        received,
    ]
    assert results == [[{"a": 1}]] * 7
    with pytest.raises(TypeError, match="not columns"):
        data.take([0])


def test_the_sample_that_does_not_fit_is_named(tmp_path):
    for name in "ab":
        with treepack.Writer(tmp_path, name) as writer:
            writer.extend({"x": "7" if (name, row) == ("b", 7) else row} for row in range(10))
    data, good = treepack.Dataset(tmp_path, type=dict[str, int]), []
    for read in lambda: data[10:][7], lambda: data.__getitems__([3, 17]), lambda: good.extend(data):
        with pytest.raises(UnpackError, match="expected int.*at sample 17 of the dataset"):
            read()
    assert len(good) == 17


def test_a_stream_goes_on_after_a_frame_that_does_not_fit():
    trees = treepack.iter_read(io.BytesIO(b"".join(map(pack, [0, "1", 2]))), type=int)
    assert next(trees) == 0
    with pytest.raises(UnpackError, match="expected int"):
        next(trees)
    assert list(trees) == [2]


def test_mistakes_in_an_array_s_annotation():
    with pytest.raises(TypeError, match="Array takes arguments"):
        unpack(b"", type=Annotated[np.ndarray, Array])
    with pytest.raises(TypeError, match="an axis is a size.*not Ellipsis"):
        Array("f4", (..., 3))


def test_a_note_that_cannot_be_hashed_is_ignored():
    assert_refused(Annotated[int, {"unit": "s"}], 1, "1", ": expected int")


def test_a_sample_is_not_refused_for_the_words_of_another(tmp_path):
    treepack.save([["a"] * 50, ["b"] * 50] * 20, path := tmp_path / "file")
    data = treepack.Dataset(path, type=list[Literal["a"]])
    assert data[0] == ["a"] * 50
    with pytest.raises(UnpackError, match="found 'b'"):
        data[1]


def test_a_type_is_compiled_once_whatever_the_other_options(monkeypatch):
    compiled, compile_ = [], Compiler.compile
    monkeypatch.setattr(Compiler, "compile", lambda *it: compiled.append(it) or compile_(*it))
    unhashable, stream = Annotated[int, {"unit": "s"}], io.BytesIO(bytes(pack(1)) * 3)
    assert list(treepack.iter_read(stream, type=unhashable, copy=True)) == [1, 1, 1]
    assert len(compiled) == 1
