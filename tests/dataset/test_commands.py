"""`inspect`, `verify` and `convert` on datasets."""

import datetime
import gzip
import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dataset.samples import write
from support.compare import assert_same
from treepack import Dataset, Writer

ROWS = [{"id": 1, "text": "naïve \u2028 東京", "tags": ["a"]}, {"id": 2**70, "x": None}, {"y": 0.1}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CLEAN = "\n".join(LINES) + "\n"
SAVED = {
    "clean.jsonl": CLEAN.encode(),
    "mark.jsonl": CLEAN.encode("utf-8-sig"),
    "joined.jsonl": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "crlf.jsonl": CLEAN.replace("\n", "\r\n").encode(),
    "blank": ("\n" + CLEAN.replace("\n", "\n \n\n")).encode(),
    "unended.json": CLEAN[:-1].encode(),
    "UPPER.JSONL": CLEAN.encode(),
    "powershell.txt": CLEAN.encode("utf-16"),
    "all.JSONL.GZ": gzip.compress(CLEAN.replace("\n", "\r\n\r\n").strip().encode("utf-8-sig")),
}


@pytest.mark.parametrize("name", SAVED)
def test_json_lines_as_people_save_them(cli, name):
    Path(name).write_bytes(SAVED[name])
    status, out, err = cli("convert", name, "train")
    assert (status, err) == (0, "")
    assert out.startswith("train: 3 samples, 1 shard, ")
    assert_same(list(Dataset("train")), ROWS)


def test_lines_that_are_not_objects(cli):
    Path("a.NDJSON").write_text('"text"\n7\n[1]\n')
    assert cli("convert", "a.NDJSON", "train", "--compress", "zstd").status == 0
    assert list(Dataset("train")) == ["text", 7, [1]]


GOOD = b'{"a": 1}\n\n' * 2000
BAD = {
    "cut": (GOOD + b'{"a": ', "line 4001, column 6: not one JSON value"),
    "two values": (GOOD + b"{} {}\n{}", "line 4001, column 4"),
    "latin-1": (GOOD + b'{"a": "\xe9"}\n', "line 4001, column 8: it is not UTF-8"),
    "repeated key": (GOOD + b'{"a": 1, "a": 2}', "line 4001: the key 'a' is there twice"),
    "deep": (GOOD + b"[" * 100_000, "line 4001"),
    "too deep to pack": (GOOD + b"[" * 600 + b"]" * 600, "too deep"),
    "cut gzip": (gzip.compress(GOOD)[:-6], "truncated or damaged after line"),
    "array": (b'[{"a": 1}, {"a": 2}]', "one JSON array"),
    "indented": (b'{\n  "a": 1\n}', "line 1: an object takes several lines"),
    "blank": (b"\n\n", "only blank lines"),
    "parquet": (b"PAR1 and no more", "Parquet file is truncated or damaged"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_source_leaves_things_as_they_were(cli, name):
    content, cause = BAD[name]
    Path("a.jsonl").write_bytes(content)
    files = sorted(os.listdir(write("old", range(3))))
    for folder in "new", "old":
        status, out, err = cli("convert", "a.jsonl", folder, "--force")
        assert (status, out, err.count("\n")) == (1, "", 1)
        assert err.startswith("treepack: a.jsonl: ")
        assert cause in err
    assert not os.path.exists("new")
    assert sorted(os.listdir("old")) == files


def test_what_is_in_the_way(cli):
    Path("a.jsonl").write_text("{}\n")
    write("mine", range(3))
    write("theirs", range(3), "other")
    for arguments, cause in [
        (["mine"], "--force"),
        (["theirs", "--force"], "did not make"),
        (["a.jsonl", "--force"], "a.jsonl: "),
        (["a.npz"], "only to a dataset"),
        (["a.parquet"], "not to a .parquet file"),
        (["new", "--no-checksum"], "a dataset is made with checksums"),
    ]:
        status, _, err = cli("convert", "a.jsonl", *arguments)
        assert status == 2
        assert cause in err
    assert cli("convert", "a.jsonl", "mine", "--force").status == 0
    assert (list(Dataset("mine")), len(Dataset("theirs"))) == ([{}], 3)
    assert cli("convert", "a.jsonl", "wiki.en/").status == 0
    assert cli("convert", "a.jsonl", "wiki.en", "--force").status == 0


def test_parquet(cli):
    count, day = 5000, datetime.date(2026, 1, 1)
    columns = {
        "id": range(count),
        "ids": pa.array([range(it % 4) for it in range(count)], pa.list_(pa.int16())),
        "vector": pa.array([[it, 0.5] for it in range(count)], pa.list_(pa.float32(), 2)),
        "holes": [[[1], None, [None]][it % 3] for it in range(count)],
        "meta": [{"day": day, "words": ["a"]}] * count,
    }
    pq.write_table(pa.table(columns), "a.bin", row_group_size=1500)
    assert cli("convert", "a.bin", "train").out.endswith("from Parquet\n")
    expected = [
        {
            "id": it,
            "ids": np.arange(it % 4, dtype=np.int16),
            "vector": np.array([it, 0.5], np.float32),
            "holes": [np.array([1]), None, [None]][it % 3],
            "meta": {"day": day, "words": ["a"]},
        }
        for it in range(count)
    ]
    assert_same(list(Dataset("train")), expected)


def test_parquet_values_are_exact_or_refused(cli):
    images = np.arange(8, dtype="f4").reshape(2, 2, 2)
    pq.write_table(pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(images)}), "a.pq")
    cli("convert", "a.pq", "tensors")
    assert_same(list(Dataset("tensors")), [{"x": image} for image in images])
    for column in pa.array([1001], pa.time64("ns")), pa.array([2**60], pa.timestamp("us")):
        pq.write_table(pa.table({"when": column}), "b.pq")
        assert "no exact value for the column 'when'" in cli("convert", "b.pq", "times").err


def test_inspect(cli):
    write("train", range(1000), "a")
    write("train", range(500), "b")
    status, out, _ = cli("inspect", "train")
    assert status == 0
    assert out.startswith("train: 1,500 samples, 2 shards, 2 writers, ")
    assert '"tokens": int32[0..22]' in out
    assert json.loads(cli("inspect", "--json", "train").out)["samples"] == 1500
    Writer("train", "c")
    status, out, err = cli("inspect", "train")
    assert (status, "1,500 samples" in out, "'c' has not finished" in err) == (1, True, True)


def test_verify_reports_every_fault(cli):
    shards = Dataset(write("train", range(900), shard_bytes=9000)).shards
    assert cli("verify", "train").out.startswith(f"train: ok (900 samples, {len(shards)} shards")
    assert "no checksum" in cli("verify", write("plain", [1], checksum=False)).out
    assert cli("verify", shards[0]).status == 0
    os.unlink(shards[0])
    for shard in shards[1:3]:
        content = bytearray(Path(shard).read_bytes())
        content[2000] ^= 1
        Path(shard).write_bytes(content)
    status, out, err = cli("verify", "train")
    assert (status, out) == (1, "")
    for shard, line in zip(shards[:3], err.splitlines(), strict=True):
        assert os.path.basename(shard) in line
