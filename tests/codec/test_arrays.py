"""Arrays whose items are plain bytes: every dtype, in every layout."""

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from support.compare import assert_same, stored_class
from support.roundtrip import refusal, round_trip, round_trip_everywhere
from support.strategies import random_array
from treepack import pack, unpack

UNITS = ["Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as", "25s"]
SIMPLE = [*"?bhilqBHILQefdgFDG", "S1", "S7", "U1", "U5", "V1", "V12", "M8", "m8"]
SIMPLE += [f"{kind}8[{unit}]" for kind in "Mm" for unit in UNITS]
STRUCTURED = [
    np.dtype("i1,f8"),
    np.dtype("i1,f8,i2", align=True),
    np.dtype(">i4,<i4,U2,M8[s]"),
    np.dtype([("é 名", "i2"), (("a title", "b"), "f4")]),
    np.dtype([("a", "f4", (2, 3)), ("b", [("c", "u1"), ("d", ">f8", 2)], 2)]),
    np.dtype([("a", ("i2", 2), 3)]),
    np.dtype([("a", "i4", (0,)), ("b", "S0"), ("c", "u1")]),
    np.dtype({"names": ["z", "a"], "formats": ["i4", "i2"], "offsets": [8, 1], "itemsize": 19}),
    np.dtype({"names": ["whole", "half"], "formats": ["u4", "u2"], "offsets": [0, 2]}),
    np.dtype((np.record, "i4,f4")),
    np.dtype([("a", "g"), ("b", ml_dtypes.bfloat16)], align=True),
    np.dtype([(f"field{index}", "u1") for index in range(300)]),
]
ML_TYPES = [
    kind
    for kind in vars(ml_dtypes).values()
    if isinstance(kind, type) and issubclass(kind, np.generic)
]
LAYOUTS = {
    "c": lambda a: a,
    "fortran": np.asfortranarray,
    "permuted": lambda a: a.transpose(1, 0, 2),
    "rows": lambda a: a[1:3],
    "every other row": lambda a: a[::2],
    "columns": lambda a: a[:, :, 1:4],
    "one column": lambda a: a[:, 2, 3],
    "reversed": lambda a: a[::-1, ::-1, ::-1],
    "broadcast": lambda a: np.broadcast_to(a[:, :1], (2, *a.shape)),
    "windows": lambda a: sliding_window_view(a, 3, axis=2),
    "diagonal": lambda a: a.diagonal(),
    "new axes": lambda a: a[None, :, None, ::2],
    "rank 0": lambda a: a[1, 2, 3, ...],
    "empty": lambda a: a[:, :0],
}


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("code", SIMPLE)
def test_simple_dtypes(code, order):
    array = random_array(np.dtype(code).newbyteorder(order), (3, 2))
    round_trip_everywhere(array)
    round_trip([array[:1], array[1:], array[:0]])
    assert round_trip(array).dtype.type is stored_class(array.dtype.type)


@pytest.mark.parametrize("dtype", STRUCTURED, ids=lambda dtype: ascii(dtype)[:50])
def test_structured_dtypes(dtype):
    array = random_array(dtype, (4, 3))
    round_trip_everywhere(array)
    round_trip([array[:1], array[1:], array.T, array[::2, ::2]])
    result = round_trip(array).dtype
    assert (result.type, result.isalignedstruct) == (dtype.type, dtype.isalignedstruct)
    assert result.fields == dtype.fields


def test_renaming_the_fields_of_one_result_leaves_later_results_alone():
    array = np.zeros(2, "i4,f4")
    round_trip(array).dtype.names = ("x", "y")
    round_trip(array)


def test_fields_renamed_between_two_packs():
    array = np.zeros(2, "i4,f4")
    round_trip(array)
    array.dtype.names = ("x", "y")
    round_trip(array)


@pytest.mark.parametrize("dtype", ["V0", []], ids=str)
def test_items_of_no_size(dtype):
    round_trip_everywhere(np.zeros((3, 2), dtype))
    round_trip([np.zeros(3, dtype), np.zeros(5, dtype)])


@pytest.mark.parametrize("kind", ML_TYPES, ids=lambda kind: kind.__name__)
def test_ml_dtypes(kind):
    array = random_array(kind, (5, 2))
    round_trip_everywhere(array)
    round_trip_everywhere(np.ones(1, kind)[0])
    round_trip([array, array.view(f"V{array.itemsize}"), array.view(f"u{array.itemsize}")])


@pytest.mark.parametrize("dtype", ["u1", "f2", ">i4", "f8", "c16", "S3", "i1,f8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, dtype):
    round_trip_everywhere(LAYOUTS[layout](random_array(dtype, (4, 5, 6))))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_large_enough_for_threads(layout):
    round_trip(LAYOUTS[layout](random_array("f4", (131, 127, 129))))


def test_every_layout_in_one_list():
    array = random_array("i4", (4, 5, 6))
    round_trip([layout(array) for layout in LAYOUTS.values()])


@pytest.mark.parametrize("copy", [False, True])
def test_c_and_fortran_order_are_kept(copy):
    c, fortran = np.ones((3, 4)), np.ones((3, 4), order="F")
    for tree in [c, fortran], [fortran, fortran + 1], [c, c + 1, fortran]:
        strides = [array.strides for array in round_trip(tree, copy=copy)]
        assert strides == [array.strides for array in tree]


def test_a_slice_writes_only_what_it_shows():
    array = np.full((1000, 1000), 0xAB, np.uint8)
    array[::100, ::100] = 1
    frame = pack(array[::100, ::100])
    assert len(frame) < 500
    assert b"\xab\xab" not in frame


def test_a_misaligned_source():
    array = np.frombuffer(bytes(range(81)), "f8", offset=1)
    assert round_trip(array).flags.aligned


@pytest.mark.parametrize("shape", [(), (1,) * 32, (0,), (0, 3), (3, 0), (0, 2**40), (2**40, 0)])
def test_extreme_shapes(shape):
    round_trip_everywhere(np.zeros(shape, "i2"))
    round_trip([np.zeros(shape, "i2"), np.zeros(shape, "i2")])


@pytest.mark.skipif(np.__version__ < "2", reason="NumPy 1 stops at rank 32")
def test_the_highest_rank():
    round_trip([np.ones((1,) * 63 + (2,)), np.zeros((1,) * 63 + (2,))])


def test_a_bool_array_keeps_bytes_other_than_one():
    round_trip(np.array([0, 1, 2, 255], np.uint8).view(bool))


def test_a_memmap_comes_back_as_one_plain_array(tmp_path):
    mapped = np.memmap(tmp_path / "data", "i4", "w+", shape=(3, 4))
    mapped[:] = np.arange(4)
    first, second, column = unpack(pack([mapped, mapped, mapped[:, 1]]))
    assert_same([first, column], [np.array(mapped), np.ones(3, "i4")])
    assert first is second


TAGGED = np.dtype("f4", metadata={"unit": "m"})


@pytest.mark.parametrize(
    "dtype",
    [
        TAGGED,
        np.dtype("M8[s]", metadata={"a": 1}),
        np.dtype("O", metadata={"vlen": str}),
        np.dtype([("a", TAGGED)]),
        np.dtype([("a", TAGGED, 2)]),
        np.dtype([("a", TAGGED), ("b", "O")]),
    ],
    ids=str,
)
def test_dtype_metadata_is_refused(dtype):
    assert refusal([np.zeros(2, "f4"), np.zeros(2, dtype)], "metadata").path == "tree[1]"


@pytest.mark.parametrize("other", ["i4", "O"])
def test_a_title_that_is_not_text_is_refused(other):
    refusal(np.zeros(1, [((5, "a"), "i4"), ("b", other)]), "title")


def test_fields_laid_over_a_number_are_refused():
    array = np.arange(3, dtype="i4").view((np.int32, [("low", "i2"), ("high", "i2")]))
    refusal(array, "dtype")
