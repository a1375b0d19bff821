"""`convert` on a folder of parts."""

import gzip
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dataset.converting import converted, refusal
from support.compare import assert_same
from treepack import Dataset


def put(name, content):
    """A file in the folder `in`: Parquet if `content` is a list of rows."""
    (path := Path("in", name)).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, list):
        pq.write_table(pa.Table.from_pylist(content), path)
    else:
        path.write_bytes(content)


def test_parts_in_natural_order_without_the_markers(cli):
    for number in range(12):
        put(f"part-{number}.snappy.parquet", [{"id": 2 * number}, {"id": 2 * number + 1}])
        put(f".part-{number}.snappy.parquet.crc", b"crc\0")
    pq.write_table(pa.table({"id": pa.array([], pa.int64())}), "in/part-12.parquet")
    put("_SUCCESS", b"")
    put("_temporary/0/part-0.parquet", [{"id": -1}])
    pq.write_metadata(pa.schema([("id", pa.int64())]), "in/_common_metadata")
    assert converted(cli, "in") == [{"id": at} for at in range(24)]
    assert cli("convert", "in/", "out").out.endswith("from 13 parts of Parquet\n")


def test_partition_folders_become_columns(cli):
    rows = [
        {"id": 0, "year": 9, "city": "São Paulo/SP=1", "_zip": "01234"},
        {"id": 1, "year": 10, "city": "7", "_zip": "75001"},
        {"id": 2, "year": None, "city": None, "_zip": "75001"},
    ]
    pq.write_to_dataset(pa.Table.from_pylist(rows), "in", partition_cols=["year", "city", "_zip"])
    assert_same(converted(cli, "in"), rows)


def test_a_partition_column_that_the_file_has_too_keeps_its_type(cli):
    put("on=true/0.parquet", [{"on": True, "id": 1}])
    assert_same(converted(cli, "in"), [{"on": True, "id": 1}])


def test_parts_with_other_columns_lose_none(cli):
    rows = [{"id": 1}, {"id": 2, "new": "a"}, {"id": "three"}]
    for number, row in enumerate(rows):
        put(f"{number}.parquet", [row])
    status, _, err = cli("convert", "in", "out")
    assert status == 0 and "0.parquet and 1.parquet differ in the column 'new'" in err
    assert_same(list(Dataset("out")), rows)


def test_parts_of_json(cli):
    put("day=2/part-0.json", b"")
    put("day=2/part-1.json.gz", gzip.compress(b""))
    put("day=2/part-2.json.gz", gzip.compress(b'{"id": 0}\n{"id": 1}\n'))
    put("day=10/part-0.json", b'[\n{"id": 2}\n]')
    assert converted(cli, "in") == [{"id": 0, "day": 2}, {"id": 1, "day": 2}, {"id": 2, "day": 10}]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("1.parquet", b"", "1.parquet: the file is empty"),
        ("1.parquet", b"PAR1 cut", "1.parquet: the Parquet file is truncated or damaged"),
        ("1.parquet", bytes(99), "1.parquet: it is not Parquet or JSON"),
        ("notes.json", b"{}", "both Parquet and JSON files: 0.parquet and notes.json"),
        ("_delta_log/0.json", b"{}", "Delta Lake table, whose files include deleted rows"),
        ("a=1/a=2/0.parquet", [{"id": 1}], "give 'a' two values"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_no_file_is_passed_over(cli, name, content, cause):
    put("0.parquet", [{"id": 0}])
    put(name, content)
    assert cause in refusal(cli, "in")


def test_a_description_is_no_part_and_an_unfinished_job_is_refused(cli):
    Path("parts/_temporary/0").mkdir(parents=True)
    Path("parts/a.jsonl").write_text('{"id": 1}\n')
    Path("parts/dataset_info.json").write_text('{"license": "mit"}')
    assert cli("convert", "parts", "train").status == 0
    assert list(Dataset("train")) == [{"id": 1}]
    Path("parts/_temporary/0/b.jsonl").write_text('{"id": 2}\n')
    assert "has not finished" in cli("convert", "parts", "other").err
