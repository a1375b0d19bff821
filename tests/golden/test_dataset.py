"""The golden folder still reads, by `Dataset` and by a reader written from the format's page."""

import struct
from pathlib import Path

import numpy as np
import pytest

import treepack
from format.reader import read
from golden import store_cases
from support.compare import assert_same

FOLDER = Path(__file__).with_name("dataset")


def parts():
    """What each writer appended. Part "a" has several shards, and "b" is compressed."""
    rows = [
        {"id": it, "text": f"né {it}", "ids": np.arange(it % 5, dtype="<i2")} for it in range(300)
    ]
    return {"a": rows[:12], "b": [*rows, None, ("other", 1.5)], "empty": []}


def test_dataset_reads_it():
    data = treepack.Dataset(FOLDER)
    expected = [it for part in parts().values() for it in part]
    data.verify()
    assert_same(list(data), expected)
    assert_same(data.__getitems__(range(len(data))), expected)


@pytest.mark.parametrize(
    ("folder", "expected", "facts"),
    [
        (FOLDER, parts(), {"part": 1}),
        (
            store_cases.FOLDER / "numbered_2",
            store_cases.numbered(),
            {"part": 2, "parts": 3, "superseded": []},
        ),
    ],
    ids=["layout 1", "layout 2"],
)
def test_the_page_describes_it(folder, expected, facts):
    found = {}
    for path in sorted(folder.glob("*.done")):
        part, samples = read(path.read_bytes()), found.setdefault(path.stem, [])
        assert {
            key: part[key] for key in part.keys() - {"attempt", "rows", "sizes", "time"}
        } == facts
        for number, (count, size) in enumerate(zip(part["rows"], part["sizes"], strict=True)):
            name = f"{path.stem}.{part['attempt']}.{number:05}.tpk"
            shard = (folder / name).read_bytes()
            head = read(shard)
            index = read(shard[head["index"] :])
            offsets, rows = index["offsets"], index["rows"]
            assert (head["shard"], index["name"], len(shard), rows[-1]) == (1, name, size, count)
            assert (offsets[0], offsets[-1]) == (*struct.unpack_from("<Q", shard, 8), head["index"])
            if part["part"] > 1:
                ends = b"".join(shard[end - 4 : end] for end in offsets[1:])
                assert index["trailers"].tobytes() == ends
            groups = [read(shard[offset:]) for offset in offsets[:-1]]
            assert list(map(len, groups)) == np.diff(rows).tolist()
            samples += [it for group in groups for it in group]
    assert_same(found, dict(sorted(expected.items())))
