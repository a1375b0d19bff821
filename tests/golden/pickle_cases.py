"""What each golden pickle holds. Once its file exists, a case's value must not change."""

import pathlib

import numpy as np

import treepack

FOLDER = pathlib.Path(__file__).with_name("pickles")


def tree():
    return {"step": 7, "rows": [np.arange(length, dtype="i4") for length in (2, 0, 3)]}


def ragged():
    return treepack.Ragged(treepack.Ragged(np.arange(5, dtype="f4"), [0, 2, 2, 5]), [0, 1, 3])


# Name -> the object, and the protocol that it is pickled with.
PICKLES = {
    "packed_2": (lambda: treepack.Packed(tree()), 2),
    "packed_4": (lambda: treepack.Packed(tree(), compress="zstd", checksum=True), 4),
    "packed_5": (lambda: treepack.Packed(tree()), 5),
    "ragged": (ragged, 4),
}
