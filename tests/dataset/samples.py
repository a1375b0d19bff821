"""Samples that say which they are, so that a wrong one shows."""

import numpy as np

import treepack
from support.compare import assert_same


def sample(index):
    return {
        "id": index,
        "text": f"sample {index} é",
        "score": index / 7,
        "tokens": np.arange(index, index + index % 23, dtype=np.int32),
    }


def write(folder, indices, name="data", **options):
    with treepack.Writer(folder, name, **options) as writer:
        writer.extend(map(sample, indices))
    return folder


def assert_holds(samples, indices):
    assert_same(list(samples), [sample(index) for index in indices])
