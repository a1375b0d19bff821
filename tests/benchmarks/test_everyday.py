"""Round trips of everyday trees, beside every peer that gives the tree back exactly."""

import msgspec
import numpy as np
import pytest
import torch

import treepack
from benchmarks.everyday import CLASSES, TREES
from benchmarks.peers import Codec, everyday_peers
from support.compare import assert_same


def without_tensors(tree):
    """`assert_same` knows no tensors. The tag keeps one from passing for an array."""
    if isinstance(tree, torch.Tensor):
        return "tensor", tree.numpy()
    if type(tree) is dict:
        return {key: without_tensors(value) for key, value in tree.items()}
    return list(map(without_tensors, tree)) if type(tree) is list else tree


def assert_exact(codec, tree):
    assert_same(without_tensors(codec.unpack(codec.pack(tree))), without_tensors(tree))


@pytest.mark.parametrize("name", TREES)
def test_everyday(race, name):
    build, target, schema = TREES[name]
    tree = build(np.random.default_rng(0))
    peers = everyday_peers(torch, map(treepack.register, CLASSES))
    if schema:
        decoder = msgspec.msgpack.Decoder(schema)
        peers["msgspec-typed"] = Codec(msgspec.msgpack.Encoder().encode, decoder.decode)

    codecs = {"treepack": Codec(treepack.pack, treepack.unpack)}
    assert_exact(codecs["treepack"], tree)
    for peer, codec in peers.items():
        try:
            assert_exact(codec, tree)
        except Exception as error:
            race.note(f"{peer} does not give it back: {type(error).__name__}")
        else:
            codecs[peer] = codec

    def round_trip(pack, unpack):
        return lambda: unpack(pack(tree))

    race({peer: round_trip(*codec) for peer, codec in codecs.items()}, must=target, rounds=9)
