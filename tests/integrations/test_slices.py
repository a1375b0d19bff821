"""A part of a frame, a matrix or a tensor stores nothing of the other rows.

Two wholes that agree only on some rows must pack to the same bytes once they are cut to those.
"""

import datetime
import decimal
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from treepack import Ragged, pack, unpack

ROWS = 21
SLICES = [slice(1), slice(8), slice(3, 5), slice(8, 17), slice(20, None), slice(0), slice(9, 9)]
MASK = np.arange(ROWS) % 3 == 1


def two_wholes(rows):
    """Numbers that are the same at `rows` alone."""
    one, other = np.random.default_rng(0).integers(1, 10**6, (2, ROWS))
    other[rows] = one[rows]
    return one.tolist(), other.tolist()


def optional(make):
    return lambda numbers: [None if number % 4 == 0 else make(number) for number in numbers]


def word(number):
    return f"{number}," * (number % 5)


def pandas_column(dtype, make):
    return lambda numbers: pd.array(optional(make)(numbers), dtype)


PANDAS = {
    "int64": np.array,
    "Int64": pandas_column("Int64", int),
    "boolean": pandas_column("boolean", lambda it: it % 3 == 0),
    "default text": lambda numbers: pd.Index([*optional(word)(numbers), ""])[:-1],
    "string[python]": pandas_column("string[python]", word),
    "string[pyarrow]": pandas_column("string[pyarrow]", word),
    "int16[pyarrow]": pandas_column("int16[pyarrow]", lambda it: it % 999),
    "bool[pyarrow]": pandas_column("bool[pyarrow]", lambda it: it % 3 == 0),
    "list[pyarrow]": pandas_column(pd.ArrowDtype(pa.list_(pa.string())), lambda it: [word(it)]),
    "category": pandas_column(pd.CategoricalDtype(range(7)), lambda it: it % 7),
    "zoned": lambda numbers: pd.to_datetime(numbers, utc=True),
    "period": lambda numbers: pd.PeriodIndex.from_ordinals(numbers, freq="s"),
    "interval": lambda numbers: pd.IntervalIndex.from_arrays(numbers, np.add(numbers, 1)),
}


@pytest.mark.parametrize("place", ["column", "index"])
@pytest.mark.parametrize("dtype", PANDAS)
def test_pandas(dtype, place):
    def part(numbers, rows):
        values = PANDAS[dtype](numbers)
        if place == "column":
            return pd.DataFrame({"x": values}).iloc[rows]
        return pd.DataFrame({"x": numbers}, pd.Index(values)).iloc[rows]

    for rows in [*SLICES, MASK, [5, 2, 5]]:
        one, other = (part(numbers, rows) for numbers in two_wholes(rows))
        pd.testing.assert_frame_equal(unpack(pack(one)), one, check_index_type=True)
        assert pack(one) == pack(other)
        assert pack(one["x"]) == pack(other["x"])


def test_the_head_of_a_text_column():
    frame = pd.DataFrame({"name": pd.array(["ann", "secret", "bob"], "string[pyarrow]")})
    assert b"secret" not in pack(frame.head(1))
    assert unpack(pack(frame.head(1)))["name"].tolist() == ["ann"]


@pytest.mark.parametrize("dtype", sorted(PANDAS.keys() - {"list[pyarrow]"}))
def test_a_multi_index(dtype):
    for rows in [*SLICES, MASK, [5, 2, 5]]:
        one, other = (
            pd.MultiIndex.from_arrays([PANDAS[dtype](numbers), numbers], names=["a", "b"])[rows]
            for numbers in two_wholes(rows)
        )
        back = unpack(pack(one))
        assert back.equals(one) and back.names == one.names and back.dtypes.equals(one.dtypes)
        assert pack(one) == pack(other)


def test_levels_keep_their_order():
    levels = [["z", "unused", "a", "m"], pd.RangeIndex(0, 3000, 10)]
    index = pd.MultiIndex(levels, [[3, -1, 0, 2], [204, 200, 201, 200]])
    back = unpack(pack(index))
    pd.testing.assert_index_equal(back, index, exact=True)
    assert back.levels[0].tolist() == ["z", "a", "m"]
    assert repr(back.levels[1]) == "RangeIndex(start=2000, stop=2050, step=10)"
    assert index.levels[0].tolist() == levels[0]


@pytest.mark.parametrize("count", [127, 128, 129, 300])
def test_codes_have_room_for_every_label(count):
    index = pd.MultiIndex.from_arrays([np.arange(400) ** 2])[-count:]
    assert unpack(pack(index)).tolist() == index.tolist()


def test_categories_are_kept():
    part = pd.Series(["a", "b", "c"], dtype="category").head(1)
    assert unpack(pack(part)).cat.categories.tolist() == ["a", "b", "c"]


def polars_columns(pl):
    return {
        "Int8": (pl.Int8, lambda it: it % 99),
        "Float64": (pl.Float64, float),
        "Boolean": (pl.Boolean, lambda it: it % 3 == 0),
        "String": (pl.String, word),
        "Binary": (pl.Binary, lambda it: word(it).encode()),
        "Decimal": (pl.Decimal(9, 0), decimal.Decimal),
        "Date": (pl.Date, lambda it: datetime.date.fromordinal(it)),
        "Enum": (pl.Enum(["a", "b", "c"]), lambda it: "abc"[it % 3]),
        "Categorical": (pl.Categorical, lambda it: f"label {it % 11}"),
    }


@pytest.mark.parametrize("parent", ["alone", "List", "Array", "Struct"])
def test_polars(parent):
    pl = pytest.importorskip("polars")
    wrap_dtype, wrap = {
        "alone": (lambda it: it, lambda it: it),
        "List": (pl.List, lambda it: [it, None, it]),
        "Array": (lambda it: pl.Array(it, 2), lambda it: [it, it]),
        "Struct": (lambda it: pl.Struct({"a": it}), lambda it: {"a": it}),
    }[parent]

    def part(numbers, rows, dtype, make):
        values = [None if number % 4 == 0 else wrap(make(number)) for number in numbers]
        whole = pl.DataFrame([pl.Series("x", values, wrap_dtype(dtype))])
        if isinstance(rows, slice):
            return whole[rows]
        if rows is MASK:
            return whole.filter(rows)
        # A null index leaves the first row's data under the null.
        return whole.select(pl.all().gather(pl.Series([None, *rows])))

    for name, column in polars_columns(pl).items():
        for rows in [*SLICES, MASK, [5, 2, 5]]:
            one, other = (part(numbers, rows, *column) for numbers in two_wholes(rows))
            back = unpack(pack(one))
            assert (back.schema, back.rows()) == (one.schema, one.rows()), name
            assert pack(one) == pack(other), name
            assert pack(one["x"]) == pack(other["x"]), name


def test_an_enum_beside_a_categorical_keeps_its_categories():
    pl = pytest.importorskip("polars")
    dtype = pl.List(pl.Struct({"a": pl.Enum(["x", "unused"]), "b": pl.Categorical}))
    rows = [[{"a": "x", "b": "kept"}], [{"a": "unused", "b": "secret"}]]
    frame = pack(pl.Series(rows, dtype=dtype).head(1))
    assert b"secret" not in frame
    assert (unpack(frame).dtype, unpack(frame).to_list()) == (dtype, rows[:1])


def ragged(numbers):
    return Ragged.from_arrays([np.full(number % 4, number) for number in numbers])


@pytest.mark.parametrize(
    "cut",
    [
        lambda numbers, rows: ragged(numbers)[rows],
        lambda numbers, rows: Ragged(ragged(numbers), range(ROWS + 1))[rows],
        lambda numbers, rows: Ragged.from_arrow(ragged(numbers).to_arrow()[rows]),
        lambda numbers, rows: np.ma.masked_greater(np.array(numbers), 10**5, copy=False)[rows],
    ],
    ids=["Ragged", "nested Ragged", "from_arrow", "masked"],
)
def test_arrays(cut):
    for rows in SLICES:
        one, other = (cut(numbers, rows) for numbers in two_wholes(rows))
        assert pack(one) == pack(other)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia", "lil"])
def test_a_sparse_matrix_that_was_made_smaller(form):
    sparse = pytest.importorskip("scipy.sparse")
    frames = []
    for numbers in two_wholes(slice(5)):
        dense = np.outer(numbers, np.arange(1, 9))
        matrix = sparse.csr_array(dense).asformat(form, copy=True)
        matrix = matrix.tobsr((1, 1)) if form == "bsr" else matrix
        matrix.resize((5, 8))
        frames.append(pack(matrix))
        assert unpack(frames[-1]).toarray().tolist() == dense[:5].tolist()
    assert frames[0] == frames[1]


def test_spare_capacity_and_the_ends_of_diagonals():
    sparse = pytest.importorskip("scipy.sparse")
    rows = sparse.csr_array(np.diag([1, 2, 3]))
    rows.indptr[-1] = 2
    assert unpack(pack(rows)).data.tolist() == [1, 2]
    diagonals = sparse.dia_array((np.full((3, 4), 7), [-1, 1, -5]), (3, 3))
    assert unpack(pack(diagonals)).data.tolist() == [[7, 7, 0, 0], [0, 7, 7, 0], [0, 0, 0, 0]]
    assert (diagonals.data == 7).all()


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_narrowed_tensor(is_transposed):
    torch = pytest.importorskip("torch")
    whole = torch.arange(30.0).reshape(3, 5, 2)
    starts, lengths = torch.tensor([1, 0, 3]), torch.tensor([2, 0, 1])
    part = torch.nested.narrow(whole, 1, starts, lengths, layout=torch.jagged)
    part = part.transpose(1, 2) if is_transposed else part
    back, double = unpack(pack([part, part * 2]))
    assert sorted(back.values().flatten().tolist()) == [2, 3, 4, 5, 26, 27]
    assert [row.tolist() for row in back.unbind()] == [row.tolist() for row in part.unbind()]
    assert back.shape[1:] == double.shape[1:]


def test_jagged_rows_in_any_order():
    torch = pytest.importorskip("torch")
    source = random.Random(0)
    for _ in range(100):
        rows = [(source.randrange(15), source.randrange(5)) for _ in range(source.randint(1, 5))]
        starts, lengths = zip(*rows, strict=True)
        offsets, lengths = torch.tensor([*starts, 20]), torch.tensor(lengths)
        back = unpack(
            pack(torch.nested.nested_tensor_from_jagged(torch.arange(20), offsets, lengths))
        )
        expected = [list(range(start, start + length)) for start, length in rows]
        assert [row.tolist() for row in back.unbind()] == expected
        used = sorted({item for row in expected for item in row})
        assert back.values().tolist() == used + [0] * (lengths.sum() - len(used))
