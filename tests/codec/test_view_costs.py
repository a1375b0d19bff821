"""Whatever `pack` writes opens through a view too, at a cost in proportion to what is touched."""

import time
import tracemalloc

import numpy as np
import pytest

import treepack
from support.compare import assert_same
from support.memory import MB, linux_only, peak_growth
from treepack import Ragged, UnpackError, pack, unpack, view

COUNT = 200_000
LONG_KEY = "a key that is long, and is not ASCII: é" * 4
ROWS = {
    "small records": lambda i: {"a": 1, "b": None, "c": True},
    "long keys": lambda i: {"a": i % 2, LONG_KEY: None},
    "many shapes": lambda i: {"a": None if i % 3 else 1, f"k{i % 40}": None},
    "nested": lambda i: {"a": [(), {"b": "word"}]},
}


@pytest.mark.parametrize("compress", [None, "zstd"])
@pytest.mark.parametrize("name", ROWS)
def test_slices_with_a_step(name, compress):
    rows = list(map(ROWS[name], range(COUNT)))
    lazy = view(pack(rows, compress=compress))
    for part in slice(None, None, -1), slice(1, None, 2), slice(None, None, -3):
        assert lazy[part].unpack() == rows[part]
        column = lazy[part].column("a")
        found = column.tolist() if isinstance(column, np.ndarray) else column.unpack()
        assert found == [row["a"] for row in rows[part]]


@pytest.mark.parametrize("dtype", ["u1", "u1,u1,u1,u1,u1,u1,u1,u1"])
def test_to_ragged_of_a_reversed_view(dtype):
    rows = [np.ones(index % 2, dtype) for index in range(COUNT)]
    lazy = view(pack([{"a": row} for row in rows], compress="zstd"))
    assert lazy[::-1].column("a").lengths.tolist() == [len(row) for row in rows[::-1]]
    ragged = view(pack(rows, compress="zstd"))[::-1].to_ragged()
    assert ragged.lengths.tolist() == [len(row) for row in rows[::-1]]
    nested = view(pack([[row] for row in rows], compress="zstd"))[::-1].to_ragged()
    assert_same(nested.values, ragged)


def test_a_slice_reads_no_other_row_if_it_need_not():
    frame = pack(["good", "BROKEN", "good"]).replace(b"BROKEN", b"\xff" * 6)
    assert view(frame)[::-2].unpack() == ["good", "good"]


def test_a_view_takes_max_size():
    packed = treepack.Packed([{"a": np.ones(100_000)}] * 1000)
    with pytest.raises(UnpackError, match="max_size"):
        packed.view().column("a")
    assert len(packed.view(max_size=10**9)[:300].column("a")) == 300
    small = view(pack([[None] * 1000]), max_size=1000)
    with pytest.raises(UnpackError, match="max_size"):
        small[0].unpack()
    assert small[0].unpack(max_size=10**6) == [None] * 1000
    with pytest.raises(TypeError, match="max_size"):
        view(pack(1), max_size="1")


def work(call):
    """Processor time, which other processes do not add to."""
    start = time.process_time()
    call()
    return time.process_time() - start


@pytest.mark.parametrize(
    ("scan", "is_nested"),
    [
        (list, False),
        (lambda lazy: list(reversed(lazy)), False),
        (lambda lazy: [row.unpack() for row in lazy], True),
    ],
    ids=["forwards", "backwards", "nested"],
)
def test_many_distinct_dtypes_cost_what_one_does(scan, is_nested):
    def rows(dtype_of):
        arrays = [np.zeros(1, dtype_of(index)) for index in range(8000)]
        return view(pack([{"r": [array]} for array in arrays] if is_nested else arrays))

    distinct, alike = rows(lambda index: f"S{index + 1}"), rows(lambda _: "S9")
    # Quadratic, it is over thirty times.
    assert min(work(lambda: scan(distinct)) for _ in range(3)) < 8 * work(lambda: scan(alike))


def test_items_of_a_mixed_column_in_any_order():
    rng = np.random.default_rng(0)
    items = [
        [index, str(index), None, [index], 0.5][kind]
        for index, kind in enumerate(rng.integers(5, size=3000))
    ]
    lazy = view(pack([[item] for item in items]))
    for index in [*rng.integers(3000, size=2000), *range(700, 300, -1)]:
        assert lazy[index].unpack() == [items[index]]


@linux_only
@pytest.mark.parametrize("opener", [treepack.share, lambda tree: view(pack(tree))])
def test_one_row_of_a_long_ragged_does_not_read_every_offset(opener):
    ragged = Ragged(np.arange(2_000_000, dtype="i4"), np.arange(0, 2_000_001, 2))
    lazy = opener({"t": ragged, "nested": Ragged(ragged, np.arange(0, 1_000_001, 2))})
    tracemalloc.start()
    try:
        assert lazy["t"][777_777].tolist() == [1_555_554, 1_555_555]
        assert lazy["nested"][5][1].tolist() == [22, 23]
        assert len(lazy["t"][10:20]) == 10
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()
    assert_same(lazy["t"], ragged)


def test_damaged_offsets_are_found_when_they_are_used():
    frame = bytearray(pack({"t": Ragged(np.zeros(5000, "u1"), np.arange(5001))}))
    at = frame.index((4000).to_bytes(8, "little"))
    frame[at : at + 8] = (2**40).to_bytes(8, "little")
    ragged = view(frame)["t"]
    assert len(ragged[5]) == 1
    for use in (
        lambda: ragged[3999],
        lambda: ragged[4000],
        lambda: ragged[3990:4010],
        lambda: ragged.offsets,
        lambda: list(ragged),
        lambda: unpack(frame),
    ):
        with pytest.raises(UnpackError):
            use()


@linux_only
@pytest.mark.parametrize("size", [20_000, 2_000_000])
def test_scanning_a_compressed_frame_keeps_little(size):
    count = 200 * MB // size
    lazy = view(pack([np.full(size, index % 251, "u1") for index in range(count)], compress="lz4"))
    kept = []

    def scan():
        for index, array in enumerate(lazy):
            assert array[-1] == index % 251
            kept.extend([array] * (size < MB and index % 500 == 0))

    assert peak_growth(scan) < 40 * MB
    assert peak_growth(lazy.verify) < 40 * MB
    assert [array[0] for array in kept] == [500 * index % 251 for index in range(len(kept))]


def test_writing_to_what_a_compressed_view_gave_changes_no_later_read():
    lazy = view(bytearray(pack([[np.zeros(2 * MB, "u1")]], compress="lz4")))
    lazy[0].unpack()[0][0] = lazy.unpack()[0][0][0] = 1
    assert lazy[0][0][0] == 0
