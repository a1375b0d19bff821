"""torch can free the memory under a storage that is still alive."""

import pytest
import torch

from treepack import PackError, pack, pack_parts, register, unpack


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


def test_parts_outlive_the_tensor_s_memory():
    tensor = torch.arange(1_000_000)
    parts = pack_parts(tensor)
    tensor.share_memory_()
    others = [torch.zeros(1_000_000, dtype=torch.int64) for _ in range(4)]
    assert torch.equal(unpack(b"".join(parts)), tensor + others[0])


def test_a_hook_that_reuses_a_tensor_is_refused():
    class Number(int):
        pass

    scratch = torch.zeros(3)
    register(Number, encode=lambda number: scratch.fill_(int(number)), decode=Number)
    with pytest.raises(PackError, match="overwritten by a later call"):
        pack([Number(1), Number(2)])


def test_an_unpacked_optimizer_trains_the_unpacked_model():
    model = torch.nn.Linear(2, 1)
    frame = pack((model, torch.optim.SGD(model.parameters(), 1.0)), allow_pickle=True)
    copy, optimizer = unpack(frame, allow_pickle=True)
    copy(torch.ones(2)).backward()
    optimizer.step()
    assert torch.equal(copy.weight, model.weight - 1)
