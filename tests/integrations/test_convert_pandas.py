"""Parquet that pandas wrote, and pandas' values in a frame. Older versions run this too."""

import datetime
import os
import subprocess
import sys
from zoneinfo import ZoneInfo

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import treepack
from dataset.converting import converted
from files.conftest import cli  # noqa: F401
from support.compare import assert_same

# ruff: noqa: F811 (the fixture)

TOKYO = ZoneInfo("Asia/Tokyo")
DAYS = [datetime.datetime(2024, 1, day, tzinfo=TOKYO) for day in (1, 2, 3)]
SPARE = "__index_level_0__"
INDEXES = {
    "row numbers": (pd.RangeIndex(3), {}),
    "even ids": (
        pd.DataFrame({"id": [100, 101, 102]}).set_index("id").index,
        {"id": [100, 101, 102]},
    ),
    "named from 0": (pd.RangeIndex(3, name="id"), {"id": [0, 1, 2]}),
    "falling": (pd.RangeIndex(9, 0, -3, name="id"), {"id": [9, 6, 3]}),
    "unnamed": (pd.RangeIndex(5, 8), {SPARE: [5, 6, 7]}),
    "named as a column": (pd.RangeIndex(3, name="x"), {SPARE: [0, 1, 2]}),
    "text": (pd.Index([*"abc"], name="id"), {"id": [*"abc"]}),
    "zoned": (pd.DatetimeIndex(DAYS, name="at"), {"at": DAYS}),
    "multi": (
        pd.MultiIndex.from_arrays([pd.RangeIndex(7, 10), [*"abc"]], names=["id", "tag"]),
        {"id": [7, 8, 9], "tag": [*"abc"]},
    ),
}
COLUMNS = {
    "months": pd.PeriodIndex(["1986-09", None, "2024-01"], freq="M"),
    "quarters": pd.period_range("2024Q1", periods=3, freq="Q-MAR"),
    "ints": pd.interval_range(0, 3, closed="left"),
    "floats": pd.IntervalIndex.from_tuples([(0.5, 1.5), None, (2, 3)], closed="both"),
    "spans": pd.IntervalIndex.from_breaks(pd.to_datetime([1, 10**9, 10**18, 10**18 + 1])),
    "categories": pd.CategoricalIndex(["b", None, "a"], ordered=True),
    "numbered categories": pd.CategoricalIndex([30, 10, 30]),
    "nullable": pd.Index([2**62 + 1, None, 3], dtype="Int64"),
    "nanoseconds": pd.to_datetime([-1, 1001, 2**63 - 1]),
    "zoned nanoseconds": pd.to_datetime([-1, 1001, 10**18 + 1], utc=True).tz_convert(TOKYO),
    "durations": pd.to_timedelta([-1, None, 1001]),
}


def exactly(values):
    """pandas' scalars compare equal across zones and dtypes."""
    return [repr(None if pd.isna(it) else it) for it in values]


def expected(name):
    return exactly(COLUMNS[name].tolist())


@pytest.mark.parametrize("name", INDEXES)
def test_an_index_is_kept_unless_it_only_numbers_the_rows(cli, name):
    index, columns = INDEXES[name]
    pd.DataFrame({"x": [0.5] * 3}, index).to_parquet("a.parquet", row_group_size=2)
    samples = [dict(sorted(it.items())) for it in converted(cli, "a.parquet")]
    columns = dict(sorted((columns | {"x": [0.5] * 3}).items()))
    assert_same(samples, [{key: it[at] for key, it in columns.items()} for at in range(3)])


@pytest.mark.parametrize("index_name", [None, "id"])
def test_slices_of_a_frame_as_parts(cli, index_name):
    table = pd.DataFrame({"x": range(200_000)}).rename_axis(index_name)
    os.mkdir("in")
    for start in 0, 150_000:
        table[start : start + 150_000].to_parquet(f"in/{start}.parquet")
    rows = (table.reset_index() if index_name else table).to_dict("records")
    assert converted(cli, "in") == rows


def test_an_index_that_the_writer_lost_is_named(cli):
    table = pa.Table.from_pandas(pd.DataFrame({"x": [1, 2]}, pd.RangeIndex(5, 7, name="id")))
    pq.write_table(table[1:], "a.parquet")
    assert "did not store the values of the index 'id'" in cli("convert", "a.parquet", "out").err
    assert list(treepack.Dataset("out")) == [{"x": 2}]


@pytest.mark.parametrize("name", COLUMNS)
def test_pandas_types_as_a_column_and_as_the_index(cli, name):
    pd.DataFrame({"x": COLUMNS[name].array}, COLUMNS[name].rename("id")).to_parquet("a.parquet")
    samples = converted(cli, "a.parquet")
    for key in "x", "id":
        assert exactly(it[key] for it in samples) == expected(name)


def test_pandas_types_in_a_process_that_has_not_registered_them(cli):
    periods = pa.array(COLUMNS["months"].array)
    nested = pa.ListArray.from_arrays([0, 3, 3, 3], periods)
    columns = {"months": periods, "nested": nested, "ints": pa.array(COLUMNS["ints"].array)}
    pq.write_table(pa.table(columns), "a.parquet")
    subprocess.run([sys.executable, "-m", "treepack", "convert", "a.parquet", "out"], check=True)
    samples = list(treepack.Dataset("out"))
    for name in "months", "ints":
        assert exactly(it[name] for it in samples) == expected(name)
    assert exactly(samples[0]["nested"]) == expected("months")


def test_int96_keeps_its_nanoseconds(cli):
    ticks = [-(2**63) + 1, -1, 1, 2**63 - 1]
    column = pa.array([ticks], pa.list_(pa.timestamp("ns")))
    pq.write_table(pa.table({"x": column}), "a.parquet", use_deprecated_int96_timestamps=True)
    assert [it.value for it in converted(cli, "a.parquet")[0]["x"]] == ticks


def test_a_categorical_of_zoned_times_keeps_its_zone(cli):
    column = pa.array(DAYS, pa.timestamp("us", "Asia/Tokyo")).dictionary_encode()
    pq.write_table(pa.table({"x": column}), "a.parquet")
    assert_same(converted(cli, "a.parquet"), [{"x": day} for day in DAYS])


@pytest.mark.parametrize("name", INDEXES)
def test_frames_and_tables_pack(name):
    columns = {key: index.array for key, index in COLUMNS.items()}
    frame = pd.DataFrame(columns | {"text": [*"abc"]}, INDEXES[name][0])
    table = pa.Table.from_pandas(frame)
    back = treepack.unpack(treepack.pack([frame, table]))
    pd.testing.assert_frame_equal(back[0], frame, check_exact=True)
    assert back[1].equals(table, check_metadata=True)


def test_an_index_with_a_frequency_packs():
    index = pd.date_range("2024-01-01", periods=3)
    back = treepack.unpack(treepack.pack(index))
    assert back.equals(index) and back.freq == index.freq
