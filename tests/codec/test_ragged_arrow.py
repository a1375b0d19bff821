import numpy as np
import pyarrow as pa
import pytest

from support.compare import assert_same
from treepack.ragged import Ragged

ROWS = [[1, 2], [], [3, 4, 5], [6]]


@pytest.mark.parametrize("trailing", [(), (3,), (2, 3), (0,)])
def test_there_and_back_shares_the_values(trailing):
    values = np.random.default_rng(0).random((6, *trailing), dtype=np.float32)
    ragged = Ragged(values, [0, 2, 2, 6])
    array = ragged.to_arrow()
    array.validate(full=True)
    assert array.to_pylist() == [row.tolist() for row in ragged]
    back = Ragged.from_arrow(array)
    assert_same(back, ragged)
    assert np.shares_memory(back.values, values) == bool(values.size)


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list])
@pytest.mark.parametrize("part", [slice(None), slice(2, None), slice(1, 3), slice(2, 2)])
def test_sliced_input(kind, part):
    array = pa.array(ROWS, kind(pa.int16()))
    ragged = Ragged.from_arrow(array[part])
    assert_same(ragged.to_list(), [np.array(row, np.int16) for row in ROWS[part]])
    assert np.shares_memory(ragged.values, array.values.to_numpy()) == bool(ROWS[part])


@pytest.mark.parametrize("outer", [pa.list_, lambda item: pa.list_(item, 2)])
def test_nested_and_sliced(outer):
    rows = [[ROWS[:2], ROWS[2:]], [ROWS[1:3], ROWS[:2]]]
    array = pa.array(rows, pa.list_(outer(pa.list_(pa.int64()))))
    assert Ragged.from_arrow(array[1:]).to_arrow().to_pylist() == rows[1:]


def test_chunked_input():
    one = pa.chunked_array([ROWS])
    assert np.shares_memory(Ragged.from_arrow(one).values, one.chunk(0).values.to_numpy())
    assert Ragged.from_arrow(pa.chunked_array([ROWS, ROWS])).to_arrow().to_pylist() == ROWS * 2


def test_bools_and_strided_values_are_converted():
    ragged = Ragged((np.arange(8) % 3 == 0)[::2], [0, 1, 4])
    assert_same(Ragged.from_arrow(ragged.to_arrow()), ragged)


@pytest.mark.parametrize("rows", [[[1], None], [[1, None]], [[[1], None]]])
def test_nulls_are_refused(rows):
    with pytest.raises(ValueError, match="no nulls"):
        Ragged.from_arrow(pa.array(rows))


def test_only_list_arrays_convert():
    with pytest.raises(TypeError, match="not int64"):
        Ragged.from_arrow(pa.array([1, 2]))


def test_a_time_zone_is_not_dropped():
    zoned = pa.array([[0], [60]], pa.list_(pa.timestamp("s", "Asia/Tokyo")))
    with pytest.raises(ValueError, match="Asia/Tokyo"):
        Ragged.from_arrow(zoned)
    naive = zoned.cast(pa.list_(pa.timestamp("s")))
    assert_same(Ragged.from_arrow(naive).values, np.array([0, 60], "M8[s]"))


def test_nor_is_an_extension_type():
    class Cents(pa.ExtensionType):
        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage, _):
            return cls(storage, "shop.cents")

    prices = Cents(pa.int64(), "shop.cents").wrap_array(pa.array([199]))
    with pytest.raises(ValueError, match="cents"):
        Ragged.from_arrow(pa.ListArray.from_arrays([0, 1], prices))
