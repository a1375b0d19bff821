"""What a release pickled still loads."""

import pickle

import numpy as np
import pytest

import treepack
from golden.pickle_cases import FOLDER, PICKLES, errors, ragged, tree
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


def test_errors():
    def facts(error):
        return type(error), str(error), vars(error)

    assert list(map(facts, load("errors"))) == list(map(facts, errors()))


def test_dataset(monkeypatch):
    monkeypatch.chdir(FOLDER.parent)
    data = load("dataset")
    assert_same(list(data), list(treepack.Dataset("dataset")))
    assert not data[3]["ids"].flags.writeable


@pytest.mark.skipif(np.__version__ < "2", reason="it holds the pickle of a NumPy 2 array")
def test_batch():
    batch = load("batch")
    assert batch["text"].unpack() == ["né 3", "né 0"]
    assert (batch["id"].tolist(), batch["ids"].lengths.tolist()) == ([3, 0], [3, 0])


def test_every_pickle_has_a_case():
    assert {path.stem for path in FOLDER.iterdir()} == PICKLES.keys()
