"""`convert` gives Parquet's values exactly, or refuses them, in bounded memory."""

import sys
import uuid
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dataset.converting import converted, memory_to_convert, refusal
from support.compare import assert_same
from support.memory import MB, linux_only
from treepack import Dataset

MOMENTS = [
    *(datetime.min, datetime(1, 1, 1, 12), datetime(1500, 6, 7, 8, 9, 10, 11), None),
    *(datetime(1969, 12, 31, 23, 59), datetime(2024, 2, 29), datetime(9999, 12, 31), datetime.max),
]
# How to put a type inside another, and a value inside that.
SHAPES = {
    "plain": (lambda kind: kind, lambda it: it),
    "list": (pa.list_, lambda it: [it, None]),
    "lists": (lambda kind: pa.large_list(pa.list_(kind, 1)), lambda it: [[it]]),
    "struct": (lambda kind: pa.struct([("a.b", kind)]), lambda it: {"a.b": it}),
    "map": (lambda kind: pa.map_(pa.string(), kind), lambda it: [("key", it)]),
}
each_shape = pytest.mark.parametrize("shape", SHAPES)


def write(column, **options):
    pq.write_table(pa.table({"x": column}), "a.parquet", **options)
    return "a.parquet"


def column_of(cli, source):
    return [sample["x"] for sample in converted(cli, source)]


def extension(storage, name, metadata=""):
    """A file from a writer that had an extension type, which this process lacks."""
    notes = {"ARROW:extension:name": name, "ARROW:extension:metadata": metadata}
    schema = pa.schema([pa.field("x", storage.type, metadata=notes)])
    pq.write_table(pa.table([storage], schema=schema), "a.parquet")
    return "a.parquet"


@each_shape
@pytest.mark.parametrize("like_spark", [True, False])
def test_int96_over_all_the_years(cli, shape, like_spark):
    kind, value = SHAPES[shape]
    values = [*map(value, MOMENTS), None] * 9
    options = {"store_schema": not like_spark, "use_dictionary": like_spark, "row_group_size": 25}
    column = pa.array(values, kind(pa.timestamp("us")))
    source = write(column, use_deprecated_int96_timestamps=True, **options)
    assert pq.read_metadata(source).schema.column(shape == "map").physical_type == "INT96"
    assert_same(column_of(cli, source), values)


@pytest.mark.parametrize("microseconds", [-(2**56), 2**58])
def test_int96_outside_the_years_of_python(cli, microseconds):
    column = pa.array([microseconds], pa.timestamp("us"))
    source = write(column, use_deprecated_int96_timestamps=True)
    assert "column 'x': a timestamp is outside the years 1 to 9999" in refusal(cli, source)


def test_int96_with_nanoseconds_that_no_type_holds(cli, tmp_path):
    options = {"compression": "none", "use_dictionary": False}
    write(pa.array([datetime.max]), use_deprecated_int96_timestamps=True, **options)
    old, new = (it.to_bytes(8, "little") for it in (86_399_999_999_000, 86_399_999_999_999))
    path = tmp_path / "a.parquet"
    path.write_bytes(path.read_bytes().replace(old, new))
    assert "outside the years 1677 to 2262 has nanoseconds" in refusal(cli, path)


PARIS, EAST = ZoneInfo("Europe/Paris"), timezone(timedelta(hours=5, minutes=30))
TYPED = [
    (pa.timestamp("ns"), datetime(1969, 1, 1, 0, 0, 0, 1)),
    (pa.timestamp("s", "UTC"), datetime(9999, 12, 31, tzinfo=UTC)),
    (pa.timestamp("ns", "Europe/Paris"), datetime(2024, 10, 27, 2, 30, tzinfo=PARIS, fold=1)),
    (pa.timestamp("ms", "+05:30"), datetime(2024, 1, 1, tzinfo=EAST)),
    (pa.duration("s"), timedelta(days=-999_999)),
    (pa.duration("ns"), timedelta(microseconds=-1)),
    (pa.time64("ns"), time(23, 59, 59, 999_999)),
    (pa.time32("s"), time(1, 2, 3)),
    (pa.date64(), date(9999, 12, 31)),
    (pa.decimal128(20, 2), Decimal("-1.50")),
    (pa.binary(12), b"twelve bytes"),
    (pa.large_string(), "東京"),
    (pa.uint64(), 2**64 - 1),
    (pa.bool_(), True),
    (pa.dictionary(pa.int8(), pa.string()), "category"),
]


@each_shape
def test_each_type_in_each_shape(cli, shape):
    kind, value = SHAPES[shape]
    rows = [{str(leaf): value(it) for leaf, it in TYPED}, {str(leaf): None for leaf, _ in TYPED}]
    schema = pa.schema([(str(leaf), kind(leaf)) for leaf, _ in TYPED])
    pq.write_table(pa.Table.from_pylist(rows * 30, schema), "a.parquet", row_group_size=7)
    assert_same(converted(cli, "a.parquet"), rows * 30)


def test_values_that_need_pandas_say_so(cli, monkeypatch):
    source = write(pa.array([1], pa.timestamp("ns")))
    monkeypatch.setitem(sys.modules, "pandas", None)
    status, _, err = cli("convert", source, "out")
    assert status == 2 and "nanoseconds need pandas: pip install pandas" in err


def tensors(permutation):
    kind = pa.fixed_shape_tensor(pa.int16(), [2, 3, 4], permutation=permutation)
    storage = pa.array([range(24), range(24, 48)], kind.storage_type)
    return pa.ExtensionArray.from_storage(kind, storage)


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 1, 0], [1, 0, 2]])
def test_tensors_with_two_axes_swapped(cli, order):
    expected = [it.transpose(order) for it in np.arange(48, dtype="i2").reshape(2, 2, 3, 4)]
    assert_same(column_of(cli, write(tensors(order))), expected)
    nested = pa.ListArray.from_arrays([0, 2], tensors(order))
    assert_same(column_of(cli, write(nested)), [expected])


@pytest.mark.parametrize("order", [[2, 0, 1], [1, 2, 0]])
def test_a_permutation_that_has_two_readings_is_refused(cli, order):
    assert f"permutation {order}" in refusal(cli, write(tensors(order)))


def test_extension_types_are_known_or_refused(cli):
    key = uuid.UUID(int=7)
    keys = pa.array([key.bytes, None], pa.binary(16))
    assert column_of(cli, extension(keys, "arrow.uuid")) == [key, None]
    flags = pa.array([0, 2], pa.int8())
    assert_same(column_of(cli, extension(flags, "arrow.bool8")), [False, True])
    assert column_of(cli, extension(pa.array(["[1]"]), "arrow.json")) == ["[1]"]
    assert "extension type 'acme.money'" in refusal(cli, extension(pa.array([200]), "acme.money"))


def test_damage_never_gives_a_traceback(cli, tmp_path):
    column = pa.array([[{"at": it, "text": "a"}] for it in MOMENTS])
    content = (tmp_path / write(column, use_deprecated_int96_timestamps=True)).read_bytes()
    rng = np.random.default_rng(0)
    for _ in range(200):
        damaged = bytearray(content)
        damaged[rng.integers(len(damaged))] = rng.integers(256)
        (tmp_path / "a.parquet").write_bytes(damaged)
        status, _, err = cli("convert", "--force", "a.parquet", "out")
        assert (status > 0) == err.count("\n")


LONG = "long" * 100_000
# A row that takes 400 kB or more once it is decoded, and a row that takes nothing.
BLOWN_UP = {
    "text": (LONG, ""),
    "list": ([LONG], []),
    "struct": ({"a": [{"b": LONG.encode()}]}, None),
    "many short": (["short" * 200] * 400, []),
    "zeros": ([0] * 50_000, []),
}


@linux_only
@pytest.mark.parametrize("name", BLOWN_UP)
def test_a_small_file_of_large_rows_takes_little_memory(cli, name):
    large, small = BLOWN_UP[name]
    rows = pa.array([large, small])
    # The first rows say nothing of those that follow.
    source = write(pa.chunked_array([rows.take([1] * 5000), *[rows[:1]] * 1000]))
    assert pq.read_metadata(source).row_group(0).total_byte_size < MB
    assert memory_to_convert(source) < 100 * MB
    data = Dataset("converted")
    assert len(data) == 6000
    assert np.array_equal(data[5999]["x"], large)
