"""Round trips of everyday trees and messages, beside every peer that gives them back exactly."""

import msgspec
import numpy as np
import pytest
import torch

import treepack
from benchmarks import everyday, messages
from benchmarks.peers import Codec, everyday_peers, typed_msgspec
from support.compare import assert_same
from support.plain_trees import MAX_BYTES_OVER_MSGPACK, bytes_over_msgpack, small_plain_trees

TREES = everyday.TREES | messages.MESSAGES


def comparable(tree):
    """`assert_same` looks into no tensor or `Struct`. Each becomes its class and its content."""
    if isinstance(tree, torch.Tensor):
        return type(tree), tree.numpy()
    if isinstance(tree, msgspec.Struct):
        return type(tree), comparable(msgspec.structs.asdict(tree))
    if type(tree) is dict:
        return {key: comparable(value) for key, value in tree.items()}
    return list(map(comparable, tree)) if type(tree) is list else tree


def assert_exact(codec, tree):
    assert_same(comparable(codec.unpack(codec.pack(tree))), comparable(tree))


@pytest.mark.parametrize("name", TREES)
def test_everyday(race, name):
    build, target, schema = TREES[name]
    tree = build(np.random.default_rng(0))
    peers = everyday_peers(torch, map(treepack.register, everyday.CLASSES + messages.CLASSES))
    if schema:
        peers["msgspec-typed"] = typed_msgspec(torch, schema)
        assert_exact(peers["msgspec-typed"], tree)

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


def test_size_of_small_plain_trees(race):
    excess = max(map(bytes_over_msgpack, small_plain_trees(5000)))
    race.figure("most bytes over msgpack", excess, " B", at_most=MAX_BYTES_OVER_MSGPACK)
