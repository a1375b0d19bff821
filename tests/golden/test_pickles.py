"""The pickles of `Packed` and `Ragged` that a release wrote still load."""

import pickle

import numpy as np
import pytest

import treepack
from golden.pickle_cases import FOLDER, PICKLES, ragged, tree
from support.compare import assert_same


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_packed(protocol):
    packed = load(f"packed_{protocol}")
    assert type(packed) is treepack.Packed
    assert_same(packed.unpack(), tree())


@pytest.mark.skipif(np.__version__ < "2", reason="it holds the pickle of a NumPy 2 array")
def test_ragged():
    assert_same(load("ragged"), ragged())


def test_every_pickle_has_a_case():
    assert {path.stem for path in FOLDER.iterdir()} == PICKLES.keys()
