"""`unpack` and the reader written from docs/format.md must find the same tree in a frame."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treepack
from format.reader import read
from support import strategies
from support.compare import assert_same
from support.strategies import Access, Box, Color, Pair, quick, random_array

DECODERS = {
    "support.strategies:Box": lambda fields: Box(**fields),
    "support.strategies:Pair": lambda fields: Pair(**fields),
    "support.strategies:Color": Color.__getitem__,
    "support.strategies:Access": Access,
}
CODECS = [None, "lz4", "zstd"]


def assert_readers_agree(tree, **options):
    frame = treepack.pack(tree, **options)
    found = read(frame, DECODERS)
    assert_same(found, treepack.unpack(frame))
    assert_same(found, tree)


@quick
@given(strategies.plain_trees)
def test_plain_trees(tree):
    assert_readers_agree(tree)


@quick
@given(strategies.trees, st.booleans(), st.sampled_from(CODECS))
def test_any_tree_with_any_options(tree, checksum, compress):
    assert_readers_agree(tree, checksum=checksum, compress=compress)


@pytest.mark.parametrize("compress", CODECS)
def test_a_frame_of_many_blocks(compress):
    tree = {
        "zeros": np.zeros(700_000, "u1"),
        "noise": random_array("f4", (100_000,)),
        "mixed": [i if i % 3 else str(i) for i in range(3000)],
        "blob": bytes(range(256)) * 2000,
    }
    assert_readers_agree(tree, compress=compress, checksum=True)


def test_a_fill_value_is_not_cast_to_the_dtype_of_its_array():
    array = np.ma.array([1, 2], "i1", mask=[0, 1])
    # Reading it makes NumPy store its default, which an int8 cannot hold.
    assert array.fill_value == 999999
    assert_readers_agree(array)


def test_every_type_of_ml_dtypes():
    kinds = [kind for kind in vars(ml_dtypes).values() if isinstance(kind, type)]
    kinds = [kind for kind in kinds if issubclass(kind, np.generic)]
    assert ml_dtypes.bfloat16 in kinds
    assert_readers_agree([random_array(kind, (3,)) for kind in kinds])


def test_an_array_met_twice_is_read_once():
    tied, masked = np.arange(5), np.ma.array([1, 2], mask=[0, 1])
    first, second = read(treepack.pack([{"a": tied, "b": masked}, (masked, [tied])]))
    assert first["a"] is second[1][0]
    assert first["b"] is second[0]
