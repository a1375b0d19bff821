"""Frames that arrive in pieces."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import strategies
from support.compare import assert_same
from support.roundtrip import placed
from treepack import HEADER_SIZE, UnpackError, frame_size, pack, pack_parts, unpack_parts

LARGE = {
    "rows": [np.arange(9000.0), np.arange(3.0), np.arange(7000.0)],
    "text": "名前" * 40_000,
    "small": np.ones(3, "u1"),
    "last": np.ones(64_000, "u1"),
}
OPTIONS = [{}, {"checksum": True}, {"compress": "lz4", "checksum": True}]


@pytest.mark.parametrize("checksum", [False, True])
def test_large_arrays_are_views_of_their_parts(checksum):
    parts = [placed(part) for part in pack_parts(LARGE, checksum=checksum)]
    tree = unpack_parts(parts)
    assert_same(tree, LARGE)
    for array in tree["rows"][0], tree["rows"][2], tree["last"]:
        assert array.flags.writeable and any(np.shares_memory(array, part) for part in parts)
    assert not unpack_parts(map(bytes, parts))["small"].flags.writeable


@strategies.quick
@given(strategies.trees, st.booleans(), st.sampled_from(OPTIONS), st.data())
def test_a_frame_cut_anywhere(tree, is_large, options, data):
    tree = [tree, LARGE] if is_large else tree
    frame = pack(tree, **options) + b"after" * data.draw(st.sampled_from([0, 9999]))
    places = st.integers(0, len(frame)) | st.integers(0, 64)
    cuts = [0, *sorted(data.draw(st.lists(places, max_size=5))), len(frame)]
    assert_same(unpack_parts(frame[start:end] for start, end in itertools.pairwise(cuts)), tree)


def test_damage():
    parts = [bytearray(part) for part in pack_parts(LARGE, checksum=True)]
    for missing in [], parts[:1], parts[:-1]:
        with pytest.raises(UnpackError, match="truncated|empty"):
            unpack_parts(missing)
    max(parts, key=len)[999] ^= 1
    with pytest.raises(UnpackError, match="checksum"):
        unpack_parts(parts)
    with pytest.raises(TypeError, match="use unpack"):
        unpack_parts(pack(1))


def test_frame_size():
    frame = pack(LARGE)
    assert frame_size(frame[:HEADER_SIZE]) == len(frame)
    for header in frame[: HEADER_SIZE - 1], bytes(HEADER_SIZE):
        with pytest.raises(UnpackError):
            frame_size(header)
