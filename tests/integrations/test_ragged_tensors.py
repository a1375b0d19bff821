import pickle

import pytest
import torch

from treepack.ragged import Ragged


@pytest.fixture
def ragged():
    return Ragged.from_arrays([torch.tensor([1.0, 2.0]), torch.tensor([]), torch.tensor([3.0])])


def test_rows_are_tensors(ragged):
    back = pickle.loads(pickle.dumps(ragged))
    assert {type(row) for row in back} == {torch.Tensor}
    assert [row.tolist() for row in back[::-1]] == [[3], [], [1, 2]]


def test_to_padded_gives_tensors(ragged):
    padded, mask = ragged.to_padded(fill=-1)
    assert torch.equal(padded, torch.tensor([[1.0, 2], [-1, -1], [3, -1]]))
    assert torch.equal(mask, padded > 0)


def test_to_takes_any_torch_device(ragged):
    moved = Ragged(ragged, [0, 3]).to(torch.device("meta"))
    assert moved.values.values.device.type == "meta"
    assert moved.values.offsets.tolist() == [0, 2, 2, 3]


def test_to_arrow_shares_the_tensor(ragged):
    array = ragged.to_arrow()
    assert array.to_pylist() == [[1, 2], [], [3]]
    assert array.values.buffers()[1].address == ragged.values.data_ptr()


def test_libraries_do_not_mix(ragged):
    with pytest.raises(ValueError, match="row 1 is ndarray"):
        Ragged.from_arrays([ragged[0], ragged[2].numpy()])
