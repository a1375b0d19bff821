"""Every method of `Ragged`, on every dtype and fill, is exact or refuses."""

import datetime as dt

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest

from support.compare import assert_same
from treepack import Ragged

NUMBERS = [*"?bBhHiIqQefdgFD", ">i4", ">f8", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]


def rows(dtype):
    return Ragged(np.array([1, 0, 1]).astype(dtype), [0, 1, 3])


@pytest.mark.parametrize(
    "dtype", [*NUMBERS, ml_dtypes.int4, "U2", "S2", "O", "m8[s]", "M8[D]", "i2,f4"]
)
def test_rows_keep_their_dtype_and_values(dtype):
    ragged = rows(dtype)
    padded, mask = ragged.to_padded()
    assert_same(padded[mask], ragged.values)
    assert_same(padded[~mask], np.zeros(1, dtype))
    assert_same(ragged[::-1].to_list(), ragged.to_list()[::-1])
    empty = Ragged(ragged[:0], [0, 0, 0])[::-1]
    assert (len(empty), empty.values.values.dtype) == (2, dtype)


@pytest.mark.parametrize(
    ("dtype", "fill", "stored"),
    [
        ("u8", 2**64 - 1, 2**64 - 1),
        ("i8", -1.0, -1),
        ("f4", 0.1, np.float32(0.1)),
        ("f2", -np.inf, -np.inf),
        ("?", 1, True),
        ("U3", "pad", "pad"),
        ("S3", "pad", b"pad"),
        ("O", None, None),
        ("M8[D]", dt.date(2020, 1, 2), np.datetime64("2020-01-02")),
        ("m8[s]", np.timedelta64(2, "m"), np.timedelta64(120, "s")),
        ("i4", np.int64(7), 7),
    ],
)
def test_a_fill_that_fits(dtype, fill, stored):
    assert rows(dtype).to_padded(fill)[0][0, 1] == stored


def test_fills_that_are_not_plain_numbers():
    assert np.isnan(rows("f4").to_padded(np.nan)[0][0, 1])
    assert np.isnat(rows("M8[s]").to_padded(np.datetime64("NaT"))[0][0, 1])
    assert rows("i2,f4").to_padded((1, 0.5))[0][0, 1].tolist() == (1, 0.5)
    assert Ragged(np.ones((3, 2)), [0, 1, 3]).to_padded([7, 8])[0][0, 1].tolist() == [7, 8]
    masked = Ragged(np.ma.array([1, 2, 3], mask=[0, 1, 0], fill_value=9), [0, 1, 3])
    padded, _ = masked.to_padded(np.ma.masked)
    assert (padded.tolist(), padded.fill_value) == ([[1, None], [None, 3]], 9)


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        ("u1", -1),
        ("u1", np.int64(256)),
        ("i8", 2**63),
        ("i8", 0.5),
        ("i4", np.nan),
        ("?", -100),
        ("f2", -1e9),
        ("f2", 1e-20),
        ("f8", 1j),
        ("f8", None),
        (ml_dtypes.float8_e4m3fn, 1000),
        (ml_dtypes.int4, 8),
        ("U2", "pad"),
        ("M8[D]", np.datetime64("2020-01-02T03")),
        ("u1,f4", -1),
    ],
)
def test_a_fill_that_does_not(dtype, fill):
    with pytest.raises(ValueError, match="cannot hold the fill"):
        rows(dtype).to_padded(fill)


@pytest.mark.parametrize(
    "values",
    [
        np.array(["a\0b", "c"]),
        np.array([b"a\0b", b"c"]),
        np.array([1, 2], ">i4"),
        np.array([1, 2], "M8[5s]"),
    ],
    ids=str,
)
def test_to_arrow_keeps_the_values(values):
    assert Ragged(values, [0, 2]).to_arrow().to_pylist() == [values.tolist()]


@pytest.mark.parametrize(
    "values",
    [
        np.array([2**40], "M8[D]"),
        np.array([2**60 + 1, 0.5], "O"),
        np.ones(1, "c8"),
        np.ones(1, "i4,i4"),
    ],
    ids=str,
)
def test_to_arrow_refuses_what_it_would_change(values):
    with pytest.raises((TypeError, ValueError)):
        Ragged(values, [0, len(values)]).to_arrow()


@pytest.mark.parametrize("permutation", [None, [2, 0, 1]])
def test_from_a_list_of_fixed_shape_tensors(permutation):
    kind = pa.fixed_shape_tensor(pa.float32(), [2, 3, 4], permutation=permutation)
    storage = pa.FixedSizeListArray.from_arrays(np.arange(72, dtype="f4"), 24)
    tensors = pa.ExtensionArray.from_storage(kind, storage)
    lists = pa.ListArray.from_arrays([0, 1, 3], tensors)
    # By Arrow's specification. pyarrow's own `to_numpy_ndarray` gets permuted strides wrong.
    values = np.arange(72, dtype="f4").reshape(3, 2, 3, 4)
    values = values.transpose(0, 3, 1, 2) if permutation else values
    assert_same(Ragged.from_arrow(lists), Ragged(values, [0, 1, 3]))
    assert_same(Ragged.from_arrow(lists[1:])[0], values[1:])


def test_from_other_arrow_layouts():
    def values(array):
        return Ragged.from_arrow(pa.ListArray.from_arrays([0, len(array)], array)).values

    assert_same(values(pa.array([5, 5]).dictionary_encode()), np.array([5, 5]))
    assert values(pa.array([[1], [2, 3]], pa.list_view(pa.int8()))).lengths.tolist() == [1, 2]
    records = [{"a": 2**60 + 1}, {"a": None}]
    assert values(pa.array(records)).tolist() == records
    for hidden in (
        pa.DictionaryArray.from_arrays([0, 1], [1, None]),
        pa.RunEndEncodedArray.from_arrays([1, 2], [1, None]),
    ):
        with pytest.raises(ValueError, match="no nulls"):
            values(hidden)
