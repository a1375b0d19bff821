"""What `collate()` makes of samples, with no workers."""

import collections
import types

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from support.batches import assert_same_batch
from treepack import Ragged
from treepack.torch import collate

Pair = collections.namedtuple("Pair", "left right")
libraries = pytest.mark.parametrize("library", [np, torch])


@pytest.mark.parametrize(
    "sample",
    [
        lambda n: np.full((2, 3), n, np.float32),
        lambda n: np.full((2, 3), n, np.uint8).T,
        lambda n: np.array(n),
        lambda n: np.zeros((0, 2)),
        lambda n: np.ones(2, [np.int32, np.int64, np.int16][n]),
        lambda n: torch.full((2,), n, dtype=torch.bfloat16),
        lambda n: (n, n / 2, n > 0, np.float16(n), str(n), b"x"),
        lambda n: str(n),
        lambda n: [n, n + 1, n + 2],
        lambda n: {"a": {"b": [np.arange(2) + n, "text"]}, "c": Pair(n, torch.ones(2)), "d": []},
        lambda n: collections.OrderedDict(b=n, a=n),
        lambda n: collections.UserDict(a=n),
        lambda n: types.MappingProxyType({"a": n}),
        lambda n: collections.deque([n, n]),
        lambda n: range(n, n + 2),
    ],
)
def test_agreeing_shapes_collate_as_torch_does(sample):
    samples = [sample(n) for n in range(3)]
    assert_same_batch(collate()(samples), default_collate(samples))


@libraries
def test_under_ragged_an_array_gives_ragged_at_any_depth(library):
    samples = [
        [library.arange(128 - n), {"boxes": (library.ones((n, 4)), library.ones(2))}]
        for n in range(3)
    ]
    tokens, rest = collate(ragged=True)(samples)
    boxes, dense = rest["boxes"]
    assert_same_batch(tokens, Ragged.from_arrays([torch.arange(128 - n) for n in range(3)]))
    assert (boxes.values.shape, boxes.lengths.tolist()) == ((3, 4), [0, 1, 2])
    assert dense.lengths.tolist() == [2, 2, 2]


@libraries
def test_ragged_true_keeps_equal_lengths_ragged(library):
    samples = [{"x": library.arange(2), "ids": [1, 2], "y": library.ones(()), "at": (1, 2)}] * 3
    batch = collate(ragged=True)(samples)
    assert_same_batch(batch["x"], Ragged(torch.tensor([0, 1] * 3), [0, 2, 4, 6]))
    assert_same_batch(batch["ids"], Ragged(torch.tensor([1, 2] * 3), [0, 2, 4, 6]))
    assert_same_batch(
        [batch["y"], batch["at"]], default_collate([(s["y"], (1, 2)) for s in samples])
    )


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [([[1], [], [2, 3]], torch.int64), ([[0.1], []], torch.float64), ([[True], []], torch.bool)],
)
def test_under_ragged_uneven_lists_of_numbers_give_ragged(rows, dtype):
    batch = collate(ragged=True)(rows)
    assert (batch.values.dtype, [row.tolist() for row in batch]) == (dtype, rows)


@libraries
@pytest.mark.parametrize(
    "make",
    [
        lambda ones: [ones((2, 3)), ones((2, 4))],
        lambda ones: [ones(2), ones((2, 1))],
        lambda ones: [ones(()), ones(1)],
        lambda ones: [ones(2), None],
        lambda ones: [[ones(1)], [ones(1), ones(2)]],
        lambda ones: [{"a": ones(1)}, {"b": ones(1)}],
        lambda ones: [["a"], ["b", "c"]],
        lambda ones: [[2**70], []],
        lambda ones: [None, 1],
    ],
)
def test_under_ragged_anything_else_is_a_list_with_tensors_for_arrays(library, make):
    batch = collate(ragged=True)(make(lambda shape: library.ones(shape, dtype=library.float32)))
    assert_same_batch(batch, make(torch.ones))


@pytest.mark.parametrize("dtype", ["U1", "O", "M8[D]", "g", "i4,i4"])
def test_under_ragged_arrays_that_torch_cannot_hold_stay_arrays(dtype):
    samples = [np.zeros(2, dtype), np.zeros(2, dtype)]
    assert_same_batch(collate(ragged=True)(samples), samples)


def test_under_ragged_masks_are_not_dropped():
    samples = [np.ma.array([1, 2], mask=[0, 1])] * 2
    assert_same_batch(collate(ragged=True)(samples), samples)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shapes", [[(2,), (2,)], [(2,), (3,)], [(2, 1), (2, 2)]])
def test_read_only_reversed_and_big_endian_arrays(shapes):
    samples = [np.arange(np.prod(shape), dtype=">i4").reshape(shape)[::-1] for shape in shapes]
    for sample in samples:
        sample.flags.writeable = False
    batch = collate(ragged=len(set(shapes)) > 1)(samples)
    assert [row.tolist() for row in batch] == [row.tolist() for row in samples]


@pytest.mark.parametrize("base", [object, torch.Tensor, str])
def test_types_added_to_torch_s_table_are_honoured(monkeypatch, base):
    kind = type("Kind", (base,), {})
    monkeypatch.setitem(default_collate_fn_map, kind, lambda batch, collate_fn_map: len(batch))
    assert collate()([{"a": kind()}] * 3) == {"a": 3}


def test_a_function_s_batch_passes_through_untouched():
    batch = object()
    assert collate(lambda samples: batch)([1]) is batch


def test_bad_arguments():
    with pytest.raises(TypeError, match="callable"):
        collate([np.ones(1)])
    with pytest.raises(ValueError, match="only without fn"):
        collate(list, ragged=True)


@pytest.mark.parametrize("lengths", [(2, 2), (2, 1), (0, 2), (1,)])
@pytest.mark.parametrize(
    "item", ["word", b"raw", None, [1, 2], ("a", 1), {"a": 1}, torch.ones(2)], ids=repr
)
def test_under_ragged_a_list_of_anything_but_numbers_stays_as_it_is(item, lengths):
    rows = [[item] * length for length in lengths]
    assert_same_batch(collate(ragged=True)([{"w": row} for row in rows]), {"w": rows})
    assert_same_batch(collate(ragged=True)([(row,) for row in rows]), [rows])


def test_under_ragged_a_sample_that_is_a_list():
    assert collate(ragged=True)([["a", "b"], ["c", "d"]]) == [["a", "b"], ["c", "d"]]
    tokens, labels = collate(ragged=True)([[np.arange(2), 0], [np.arange(3), 1]])
    assert (tokens.lengths.tolist(), labels.tolist()) == ([2, 3], [0, 1])


@libraries
@pytest.mark.parametrize(
    "empty", [[], (), np.array([]), torch.tensor([], dtype=torch.int64)], ids=repr
)
def test_under_ragged_an_empty_row_takes_the_others_dtype_and_shape(library, empty):
    boxes = library.ones((2, 4), dtype=library.float32)
    for rows, offsets in ([boxes, empty], [0, 2, 2]), ([empty, boxes], [0, 0, 2]):
        batch = collate(ragged=True)([{"b": row} for row in rows])
        assert_same_batch(batch["b"], Ragged(torch.ones(2, 4), offsets))
    assert collate(ragged=True)([{"b": empty}, {"b": boxes[:0]}])["b"].values.shape == (0, 4)


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [
        ([[1], [0.5, 2]], torch.float64),
        ([[True], [2]], torch.int64),
        ([[2**63], [1]], torch.uint64),
        ([[np.float32(0.5)], []], torch.float32),
        ([[1, 2], np.array([3], "i2")], torch.int64),
        ([np.array([1], "i4"), np.array([2**40, 1])], torch.int64),
        ([np.array([2**40 + 1]), np.array([0.5], "f4")], torch.float64),
    ],
)
def test_under_ragged_numbers_of_several_types_are_one_ragged(rows, dtype):
    batch = collate(ragged=True)([{"a": row} for row in rows])["a"]
    assert batch.values.dtype == dtype
    assert [row.tolist() for row in batch] == [list(row) for row in rows]


def test_under_ragged_no_number_is_rounded():
    assert collate(ragged=True)([[2**60 + 1], [0.5]]) == [[2**60 + 1], [0.5]]
