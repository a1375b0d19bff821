"""torch can free the memory under a storage that is still alive."""

import pytest
import torch

from treepack import PackError, pack, register


@pytest.mark.parametrize(
    "move",
    [
        lambda tensor: tensor.resize_(2 * len(tensor)),
        lambda tensor: tensor.share_memory_(),
        lambda tensor: tensor.untyped_storage().resize_(0),
    ],
    ids=["resize_", "share_memory_", "empty storage"],
)
def test_a_hook_that_moves_a_tensor_already_planned(move):
    class Mover:
        pass

    def encode(_):
        move(tensor)

    tensor = torch.ones(1_000_000)
    register(Mover, encode=encode, decode=lambda _: None)
    with pytest.raises(PackError, match="resized or moved"):
        pack([tensor, Mover()])
