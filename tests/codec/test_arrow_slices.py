"""A part of an Arrow table stores nothing of the other rows.

Two tables that agree only on some rows must pack to the same bytes once they are cut to those.
"""

import decimal
import random

import numpy as np
import pyarrow as pa
import pytest

from treepack import pack, unpack

ROWS = 21
VERSION = int(pa.__version__.partition(".")[0])

# A column is a function that makes an array from seeds. Each row depends on its own seed alone.


def draw(seeds, salt, make):
    return [make(random.Random(f"{salt} {seed}")) for seed in seeds]


def nulls(seeds, salt):
    return np.array(draw(seeds, f"null {salt}", lambda it: it.random() < 0.25), bool)


def with_nulls(array, mask):
    """Leaves the values where they are, under the nulls."""
    buffers = array.buffers()[: array.type.num_buffers if array.type.num_fields else None]
    buffers[0] = pa.py_buffer(np.packbits(~mask, bitorder="little"))
    children = None
    if array.type.num_fields:
        is_struct = pa.types.is_struct(array.type)
        children = array.flatten() if is_struct else [array.values]
    return pa.Array.from_buffers(array.type, len(array), buffers, children=children)


def plain(kind, make):
    return lambda seeds: pa.array(draw(seeds, "value", make), kind)


def optional(kind, make):
    return plain(kind, lambda it: None if it.random() < 0.25 else make(it))


def masked(column):
    def make(seeds):
        array = column(seeds)
        return with_nulls(array, nulls(seeds, array.type))

    return make


def item_seeds(seeds, sizes):
    return [f"{seed}.{at}" for seed, size in zip(seeds, sizes, strict=True) for at in range(size)]


def lists(column, cls=pa.ListArray):
    def make(seeds):
        sizes = draw(seeds, "size", lambda it: it.randrange(4))
        return cls.from_arrays(np.cumsum([0, *sizes]), column(item_seeds(seeds, sizes)))

    return make


def list_views(column, cls):
    """The last row's items come first."""

    def make(seeds):
        sizes = np.array(draw(seeds, "size", lambda it: it.randrange(4)), int)
        items = column(item_seeds(seeds[::-1], sizes[::-1]))
        return cls.from_arrays(len(items) - sizes.cumsum(), sizes, items)

    return make


def pairs(column):
    return lambda seeds: pa.FixedSizeListArray.from_arrays(
        column(item_seeds(seeds, [2] * len(seeds))), 2
    )


def maps(column):
    def make(seeds):
        sizes = draw(seeds, "size", lambda it: it.randrange(4))
        items = item_seeds(seeds, sizes)
        return pa.MapArray.from_arrays(np.cumsum([0, *sizes]), TEXT(items), column(items))

    return make


def structs(column):
    return lambda seeds: pa.StructArray.from_arrays([column(seeds), BYTE(seeds)], ["a", "b"])


def unions(column, mode):
    def make(seeds):
        codes = np.array(draw(seeds, "code", lambda it: it.choice([3, 7])), np.int8)
        if mode == "sparse":
            children = [column(seeds), TEXT(seeds)]
            return pa.UnionArray.from_sparse(pa.array(codes), children, ["a", "b"], [3, 7])
        offsets = np.where(codes == 3, (codes == 3).cumsum(), (codes == 7).cumsum()) - 1
        own = np.array(seeds, object)
        children = [column(list(own[codes == 3])), TEXT(list(own[codes == 7]))]
        offsets = pa.array(offsets, pa.int32())
        return pa.UnionArray.from_dense(pa.array(codes), offsets, children, ["a", "b"], [3, 7])

    return make


def runs(column):
    def make(seeds):
        children = [pa.array(range(1, len(seeds) + 1), pa.int16()), column(seeds)]
        kind = pa.run_end_encoded(*(child.type for child in children))
        return pa.Array.from_buffers(kind, len(seeds), [None], children=children)

    return make


def dictionaries(seeds):
    indices = optional(pa.int8(), lambda it: it.randrange(3))(seeds)
    return pa.DictionaryArray.from_arrays(indices, TEXT("wxyz")[1:], ordered=True)


def tensors(seeds):
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.int8(), [2]), pairs(BYTE)(seeds))


def text(source):
    return source.randbytes(source.randrange(12)).hex()


BYTE = plain(pa.int8(), lambda it: it.randrange(1, 99))
TEXT = plain(pa.string(), text)
LEAVES = {
    "null": lambda seeds: pa.nulls(len(seeds)),
    "bool": masked(plain(pa.bool_(), lambda it: it.random() < 0.5)),
    "int8": BYTE,
    "int64": masked(plain(pa.int64(), lambda it: it.getrandbits(60))),
    "float32": optional(pa.float32(), lambda it: it.random()),
    "timestamp": plain(pa.timestamp("us", "UTC"), lambda it: it.getrandbits(40)),
    "interval": optional(pa.month_day_nano_interval(), lambda it: (1, 2, it.getrandbits(40))),
    "decimal128": masked(plain(pa.decimal128(9), lambda it: decimal.Decimal(it.randrange(999)))),
    "decimal256": plain(pa.decimal256(50), lambda it: decimal.Decimal(it.getrandbits(99))),
    "binary(3)": masked(plain(pa.binary(3), lambda it: it.randbytes(3))),
    "binary(0)": optional(pa.binary(0), lambda _: b""),
    "string": TEXT,
    "large_string": masked(plain(pa.large_string(), text)),
    "binary": masked(plain(pa.binary(), text)),
    "large_binary": optional(pa.large_binary(), text),
    "dictionary": dictionaries,
    "extension": tensors,
}
PARENTS = {
    "alone": lambda column: column,
    "list": lambda column: masked(lists(column)),
    "large_list": lambda column: lists(column, pa.LargeListArray),
    "fixed_size_list": lambda column: masked(pairs(column)),
    "map": lambda column: masked(maps(column)),
    "struct": lambda column: masked(structs(column)),
    "sparse_union": lambda column: unions(column, "sparse"),
    "dense_union": lambda column: unions(column, "dense"),
    "runs": runs,
}
if VERSION >= 16:
    LEAVES["string_view"] = optional(pa.string_view(), text)
    LEAVES["binary_view"] = plain(pa.binary_view(), text)
    PARENTS["list_view"] = lambda column: masked(list_views(column, pa.ListViewArray))
    PARENTS["large_list_view"] = lambda column: list_views(column, pa.LargeListViewArray)
SLICES = [(0, 1), (0, 8), (3, 5), (8, 17), (20, 21), (0, 0), (9, 9), (21, 21), (0, 21)]


def assert_same_frames(one, other):
    frame = pack(one)
    back = unpack(frame)
    assert type(back) is type(one) and back.equals(one)
    assert frame == pack(other)
    return back


def check_slices(column, slices):
    for start, stop in slices:
        one, other = (
            pa.RecordBatch.from_arrays(
                [column([f"{at}" if start <= at < stop else f"{name}{at}" for at in range(ROWS)])],
                ["x"],
            )[start:stop]
            for name in ("one", "other")
        )
        own_rows = column([f"{at}" for at in range(start, stop)])
        assert assert_same_frames(one, other)["x"].equals(own_rows)
        assert_same_frames(*(pa.Table.from_batches([it, it]) for it in (one, other)))


@pytest.mark.parametrize("leaf", LEAVES)
@pytest.mark.parametrize("parent", PARENTS)
def test_a_slice_does_not_depend_on_the_other_rows(parent, leaf):
    check_slices(PARENTS[parent](LEAVES[leaf]), SLICES)


@pytest.mark.parametrize("inner", PARENTS)
@pytest.mark.parametrize("outer", PARENTS)
def test_nor_does_a_slice_of_nested_types(outer, inner):
    if outer == inner == "runs":
        pytest.skip("Arrow has no runs of runs")
    source = random.Random(f"{outer} {inner}")
    for leaf in source.sample(sorted(LEAVES), 3):
        check_slices(PARENTS[outer](PARENTS[inner](LEAVES[leaf])), source.sample(SLICES, 3))


def under_nulls(column):
    """Two arrays with the same nulls, and other data under them."""
    mask = nulls(range(ROWS), "outer")
    for name in "one", "other":
        array = column([f"{name}{at}" if mask[at] else f"{at}" for at in range(ROWS)])
        yield pa.table({"x": with_nulls(array, mask)})


@pytest.mark.parametrize("leaf", LEAVES)
@pytest.mark.parametrize("parent", [structs, lists, pairs, maps])
def test_what_lies_under_a_null_parent_is_not_stored(parent, leaf):
    assert_same_frames(*under_nulls(parent(LEAVES[leaf])))


@pytest.mark.parametrize("column", [BYTE, TEXT, plain(pa.bool_(), lambda it: it.random() < 0.5)])
def test_what_lies_under_a_null_is_not_stored(column):
    assert_same_frames(*under_nulls(column))


@pytest.mark.parametrize("parent", PARENTS)
def test_text_deep_under_a_null_is_not_stored(parent):
    def words(seeds):
        return pa.array([f"word of {seed}" for seed in seeds], pa.string())

    table, _ = under_nulls(structs(PARENTS[parent](words)))
    frame = pack(table)
    assert b"word of one" not in frame and b"word of " in frame
    assert unpack(frame).equals(table)


def test_a_field_that_may_not_be_null_is_cleared_to_zero():
    field = pa.field("a", pa.int8(), nullable=False)
    mask = pa.array([False, True])
    array = pa.StructArray.from_arrays([pa.array([5, 6], pa.int8())], fields=[field], mask=mask)
    back = unpack(pack(pa.table({"x": array})))["x"].chunk(0)
    assert back.equals(array) and back.field(0).to_pylist() == [5, 0]


def test_rows_that_a_filter_dropped_are_not_stored():
    words = pa.array(["first", "dropped", "last"])
    columns = {"text": words, "list": pa.ListArray.from_arrays([0, 1, 2, 3], words)}
    if VERSION >= 16:
        columns["views"] = pa.ListViewArray.from_arrays([0, 1, 2], [1, 1, 1], words)
    table = pa.table(columns)
    for part in table.filter([True, False, True]), table.take([2, None, 0, 0]):
        assert b"dropped" not in pack(part)
        assert unpack(pack(part)).equals(part)


def test_a_slice_inside_long_runs():
    ends, values = [2**40, 2**41, 2**42, 2**43], ["before", "b", "c", "after"]
    array = pa.RunEndEncodedArray.from_arrays(ends, values)[2**40 + 5 : 2**41 + 2]
    back = unpack(pack(pa.table({"x": array})))["x"].chunk(0)
    assert back.run_ends.to_pylist() == [2**40 - 5, 2**40 - 3]
    assert back.values.to_pylist() == ["b", "c"]


def test_runs_that_cross_a_null_list():
    items = pa.RunEndEncodedArray.from_arrays([2, 3, 6], ["a", "hidden", "c"])
    array = with_nulls(pa.ListArray.from_arrays([0, 1, 4, 6], items), np.array([0, 1, 0], bool))
    frame = pack(pa.table({"x": array}))
    assert b"hidden" not in frame
    assert unpack(frame)["x"].to_pylist() == [["a"], None, ["c", "c"]]


@pytest.mark.skipif(VERSION < 16, reason="no list views")
def test_list_views_that_overlap_still_share_their_items():
    windows = pa.ListViewArray.from_arrays(range(1000), [500] * 1000, pa.array(range(1500)))
    table = pa.table({"x": windows[100:900]})
    back = unpack(pack(table))
    assert back.equals(table)
    assert back["x"].chunk(0).values.to_pylist() == list(range(100, 1399))


def test_a_dictionary_keeps_its_unused_values():
    table = pa.table({"x": pa.array(["a", "b", "c", "outside"])[:3].dictionary_encode()})[:1]
    assert unpack(pack(table))["x"].chunk(0).dictionary.to_pylist() == ["a", "b", "c"]


def test_a_dictionary_that_is_a_slice():
    array = pa.DictionaryArray.from_arrays([0, 0], pa.array(["a", "outside"])[:1])
    frame = pack(pa.table({"x": array}))
    assert b"outside" not in frame and unpack(frame)["x"].to_pylist() == ["a", "a"]


def test_columns_with_unlike_chunks_and_tables_with_none():
    words = pa.array(["a", "b", "c", "d", "outside"])
    table = pa.table({"x": pa.chunked_array([words[:1], words[1:4]]), "y": words[:4]})
    for part in table, table.select([]), table.replace_schema_metadata({"key": "value"}):
        back = unpack(pack(part))
        assert back.equals(part, check_metadata=True) and len(back) == 4
        assert b"outside" not in pack(part)


def test_packing_leaves_the_buffers_as_they_were():
    values = np.arange(1, 5)
    table = pa.table({"x": with_nulls(pa.array(values), values == 2)})
    assert unpack(pack(table))["x"].to_pylist() == [1, None, 3, 4]
    assert values.tolist() == [1, 2, 3, 4]
