"""Arrays that are rebuilt from parts: objects, variable strings, masks, and `Ragged`."""

import numpy as np
import pytest

from support.compare import assert_same
from support.roundtrip import is_view_of, refusal, round_trip, round_trip_everywhere
from support.strategies import object_array
from treepack import Ragged, pack, unpack

needs_numpy_2 = pytest.mark.skipif(np.__version__ < "2", reason="StringDType came with NumPy 2")
LAYOUTS = {
    "flat": lambda a: a,
    "c": lambda a: a.reshape(2, 3),
    "fortran": lambda a: a.reshape(2, 3).T,
    "strided": lambda a: a.reshape(2, 3)[::-1, ::2],
    "rank 0": lambda a: a[1, ...],
    "empty": lambda a: a[:0].reshape(0, 3),
}


def check_rebuilt(array):
    round_trip_everywhere(array)
    result = round_trip(array)
    assert result.flags.fnc == array.flags.fnc
    assert result.flags.owndata
    assert result.flags.writeable
    return result


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "items",
    [
        [None, [1, 2], "a", {"b": 1.5}, (3,), np.float32(1)],
        [[index, index] for index in range(6)],
        [np.full(2, index) for index in range(6)],
        [np.array(index) for index in range(6)],
        [object_array([index]) for index in range(6)],
    ],
    ids=["mixed", "lists", "arrays", "rank 0 arrays", "object arrays"],
)
def test_object_arrays(items, layout):
    check_rebuilt(LAYOUTS[layout](object_array(items)))


@needs_numpy_2
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "options",
    [{}, {"coerce": False}, {"na_object": None}, {"na_object": np.nan}, {"na_object": "?"}],
    ids=str,
)
def test_variable_strings(options, layout):
    missing = options.get("na_object", "")
    items = ["a\0", missing, "名" * 200, "nan", "None", missing]
    check_rebuilt(LAYOUTS[layout](np.array(items, np.dtypes.StringDType(**options))))


@needs_numpy_2
def test_an_unusual_missing_value_is_refused():
    refusal(np.array(["a"], np.dtypes.StringDType(na_object=object())), "na_object")


@needs_numpy_2
def test_one_long_string_many_times_opens_by_default():
    array = np.full(3000, "x" * 10_000, np.dtypes.StringDType())
    assert (unpack(pack(array)) == array).all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "dtype",
    [
        np.dtype([("n", "u1"), ("o", "O")]),
        np.dtype([("n", "u1"), ("o", "O")], align=True),
        np.dtype([(("title", "n"), ">i4", (2, 2)), ("o", "O", 2)]),
        np.dtype([("n", "f8"), ("o", [("inner", "O"), ("text", "U3")])]),
        np.dtype({"names": ["n", "o"], "formats": ["i2", "O"], "offsets": [17, 0], "itemsize": 32}),
    ],
    ids=["packed", "aligned", "subarrays", "nested", "gaps"],
)
def test_structured_arrays_that_hold_objects(dtype, layout):
    array = np.zeros(6, dtype)
    for index in range(6):
        array["n"][index], array["o"][index] = index, str(index)
    result = check_rebuilt(LAYOUTS[layout](array))
    assert result.dtype.fields == dtype.fields
    assert result.dtype.isalignedstruct == dtype.isalignedstruct


def test_a_record_dtype_that_holds_objects_is_refused_with_a_fix():
    array = np.zeros(2, (np.record, "i4,O"))
    refusal(array, r"array.view\(\(numpy.void, array.dtype\)\)")
    round_trip(array.view((np.void, array.dtype)))


def test_a_structured_array_that_is_mostly_gaps_opens_by_default():
    dtype = np.dtype({"names": ["a"], "formats": ["O"], "itemsize": 1 << 20})
    assert unpack(pack(np.zeros(100, dtype))).shape == (100,)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["i1", "f2", ">f8", "U2", "O", "M8[s]", "i2,f4", "i2,O"])
@pytest.mark.parametrize("mask", [np.ma.nomask, False, [0, 1, 0, 0, 1, 1]], ids=str)
def test_masked_arrays(mask, dtype, layout):
    array = LAYOUTS[layout](np.ma.array(np.arange(6).astype(dtype), mask=mask))
    # Twice, because comparing reads `fill_value`, and NumPy then stores its default.
    for _ in range(2):
        result = round_trip(array)
        assert (result.mask is np.ma.nomask) == (array.mask is np.ma.nomask)


def test_a_masked_array_keeps_its_settings_and_hidden_values():
    array = np.ma.array([1.5, 2.5], mask=[1, 0], fill_value=-1, hard_mask=True)
    result = round_trip(array)
    assert (result.hardmask, result.fill_value, result.data[0]) == (True, -1, 1.5)


def test_a_masked_array_is_a_view():
    frame = pack(np.ma.array([1, 2], mask=[1, 0]))
    result = unpack(frame)
    assert is_view_of(result.data, frame)
    assert is_view_of(result.mask, frame)
    result.fill_value = 5
    assert result.filled().tolist() == [5, 2]


def test_a_copied_masked_array_can_be_changed():
    result = unpack(pack(np.ma.array([1, 2], mask=[1, 0])), copy=True)
    result[0], result[1] = 7, np.ma.masked
    assert result.tolist() == [7, None]


def test_some_fields_of_a_masked_array():
    array = np.ma.array([(1, 2, 3)], "i1,i4,i8", mask=[(0, 0, 1)])[["f0", "f2"]]
    assert unpack(pack(array)).tolist() == [(1, None)]


def test_a_masked_memmap(tmp_path):
    mapped = np.memmap(tmp_path / "data", "i4", "w+", shape=2)
    assert unpack(pack(np.ma.array(mapped, mask=[0, 1]))).tolist() == [0, None]


def test_a_masked_array_with_an_attribute_is_refused():
    array = np.ma.array([1])
    array.unit = "m"
    refusal(array, "'unit' would be lost")


@pytest.mark.parametrize(
    "ragged",
    [
        Ragged(np.arange(6), [0, 2, 2, 6]),
        Ragged(np.arange(6), [1, 3, 4]),
        Ragged(np.arange(6), [0]),
        Ragged(np.ones((5, 3), "f4", order="F"), [0, 1, 5]),
        Ragged(Ragged(np.arange(6), [0, 2, 2, 6]), [0, 0, 3]),
        Ragged(np.ma.array([1, 2], mask=[0, 1]), [0, 2]),
        Ragged(object_array(["a", None]), [0, 1, 2]),
    ],
    ids=repr,
)
def test_ragged(ragged):
    round_trip_everywhere(ragged)


def test_a_ragged_is_a_view_and_a_list_stays_a_list():
    rows = [np.arange(3), np.arange(2)]
    frame = pack({"ragged": Ragged.from_arrays(rows), "list": rows})
    result = unpack(frame)
    assert is_view_of(result["ragged"].values, frame)
    assert_same(result["ragged"].to_list(), result["list"])
