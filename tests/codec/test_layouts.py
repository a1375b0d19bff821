"""Which strides come back: the table in docs/types.md."""

import itertools

import numpy as np
import pytest

from support.roundtrip import is_view_of, round_trip
from treepack import pack, pack_parts, unpack, view

BLOCK = np.arange(120, dtype="i2").reshape(2, 3, 4, 5)


@pytest.mark.parametrize("axes", list(itertools.permutations(range(4))), ids=str)
def test_every_order_of_axes_is_kept(axes):
    array = BLOCK.transpose(axes)
    frame = pack({"one": array, "many": [array.copy("K") for _ in range(9)], "plain": BLOCK})
    assert BLOCK.tobytes() in pack(array)
    for tree in unpack(frame), unpack(frame, copy=True), view(frame):
        for found in tree["one"], tree["many"][8]:
            assert found.strides == array.strides
            assert np.array_equal(found, array)
    assert is_view_of(unpack(frame)["one"], frame)


def test_a_list_of_unlike_orders():
    arrays = [BLOCK.transpose(axes) for axes in itertools.permutations(range(4))]
    assert [it.strides for it in round_trip(arrays)] == [it.strides for it in arrays]


@pytest.mark.parametrize(
    "array",
    [
        BLOCK.transpose(0, 3, 1, 2)[:, ::2],
        BLOCK.transpose(0, 3, 1, 2)[::-1],
        np.broadcast_to(BLOCK[0, 0].T, (2, 5, 4)),
        np.zeros((2,) * 17, "u1").swapaxes(3, 4),
    ],
    ids=["gaps", "reversed", "broadcast", "17 axes"],
)
def test_the_rest_is_gathered(array):
    assert round_trip(array).flags.c_contiguous


def test_a_permuted_array_is_lent_as_it_lies():
    images = np.ones((4, 64, 64, 3), "f4")
    parts = pack_parts(images.transpose(0, 3, 1, 2))
    assert any(is_view_of(images, part) for part in parts)
