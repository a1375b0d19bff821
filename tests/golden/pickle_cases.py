"""What each golden pickle holds. Once its file exists, a case's value must not change."""

import pathlib

import numpy as np

import treepack

FOLDER = pathlib.Path(__file__).with_name("pickles")


def tree():
    return {"step": 7, "rows": [np.arange(length, dtype="i4") for length in (2, 0, 3)]}


def ragged():
    return treepack.Ragged(treepack.Ragged(np.arange(5, dtype="f4"), [0, 2, 2, 5]), [0, 1, 3])


def errors():
    return [
        treepack.PackError("a cause", 'tree["key"]'),
        treepack.UnpackError("a cause"),
        treepack.BufferTooSmallError(128, 64),
        treepack.ProducerError("a traceback"),
        treepack.PeerDiedError("a death"),
    ]


def _collates():
    from treepack.torch import collate

    return {"default": collate(), "ragged": collate(ragged=True), "function": collate(len)}


def _padding_collate():
    from treepack.torch import collate

    return collate(ragged=["ids"], pad={"labels": -100})


def _dataset():
    """Its paths are made relative to this folder's parent, so that they hold in any clone."""
    data = treepack.Dataset(FOLDER.with_name("dataset"), copy=False)
    data._entries = [
        entry._replace(path=f"dataset/{pathlib.Path(entry.path).name}") for entry in data._entries
    ]
    return data


def _batch():
    return treepack.Dataset(FOLDER.with_name("dataset")).take([3, 0])


# Name -> the object, and the protocol that it is pickled with.
PICKLES = {
    "packed_2": (lambda: treepack.Packed(tree()), 2),
    "packed_4": (lambda: treepack.Packed(tree(), compress="zstd", checksum=True), 4),
    "packed_5": (lambda: treepack.Packed(tree()), 5),
    "ragged": (ragged, 4),
    "errors": (errors, 4),
    "collates": (_collates, 4),
    "padding_collate": (_padding_collate, 4),
    "dataset": (_dataset, 4),
    "batch": (_batch, 4),
}
