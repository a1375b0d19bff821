"""spaCy's and thinc's objects whose arrays are on the GPU."""

import os

import cupy
import numpy as np
import pytest

from gpu import STANDIN
from gpu.device import to_device
from support.compare import assert_same
from treepack import pack, unpack

if not STANDIN or "TREEPACK_TEST_GPU" in os.environ:
    pytest.importorskip("spacy", reason="`make test-all` runs these")

import spacy
import thinc.types
from spacy.vectors import Vectors

TABLE = np.arange(12, dtype="f").reshape(4, 3)


def assert_on_device(array, expected):
    assert type(array) is cupy.ndarray
    assert_same(array.get(), expected)


@pytest.mark.parametrize("device", ["source", "cuda"])
def test_vectors(device):
    frame = pack(Vectors(data=to_device(TABLE), keys=["cat", "dog"]))
    assert_same(unpack(frame)["dog"], TABLE[1])
    back = unpack(frame, device=device)
    assert_on_device(back.data, TABLE)
    assert_on_device(back["dog"], TABLE[1])


def test_a_doc_s_tensor_moves_and_its_columns_do_not():
    doc = spacy.blank("en")("one two three four")
    doc.tensor = to_device(TABLE)
    frame = pack(doc[2])
    assert_same(unpack(frame).tensor, TABLE[2])
    token = unpack(frame, device="cuda")
    assert token.text == "three"
    assert_on_device(token.tensor, TABLE[2])


def test_thinc_ragged():
    lengths = np.array([1, 3], "i")
    ragged = thinc.types.Ragged(to_device(TABLE), to_device(lengths))
    back = unpack(pack(ragged), device="source")
    assert_on_device(back.dataXd, TABLE)
    assert_on_device(back.lengths, lengths)
