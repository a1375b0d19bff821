import pickle
import re

import numpy as np
import pytest
import torch

import treepack
from support.memory import MB, peak_growth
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


DTYPES = sorted(
    {
        dtype
        for dtype in vars(torch).values()
        if isinstance(dtype, torch.dtype)
        and re.fullmatch(
            r"torch\.(bool|u?int(8|16|32|64)|b?float\d+|float8.*|complex\d+)", str(dtype)
        )
    },
    key=str,
)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_pads_exactly(dtype):
    ragged = Ragged(torch.tensor([1, 1, 1]).to(dtype), [0, 1, 3])
    fill = 2 if dtype != torch.bool else 0
    padded, mask = Ragged(ragged, [0, 2]).to_padded(fill)
    assert (padded.dtype, padded.tolist()) == (dtype, [[[1, fill], [1, 1]]])
    assert mask.tolist() == [[[True, False], [True, True]]]
    assert ragged[::-1].lengths.tolist() == [2, 1]


def test_the_largest_fill_of_an_unsigned_dtype():
    ragged = Ragged(torch.tensor([2**63 + 1], dtype=torch.uint64), [0, 0, 1])
    assert ragged.to_padded(2**64 - 1)[0].tolist() == [[2**64 - 1], [2**63 + 1]]


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        (torch.uint8, -1),
        (torch.uint16, -100),
        (torch.uint64, -1),
        (torch.int64, 0.5),
        (torch.int32, float("nan")),
        (torch.bool, 2),
        (torch.float16, -1e9),
        (torch.float8_e4m3fn, float("inf")),
    ],
)
def test_a_fill_that_the_dtype_cannot_hold(dtype, fill):
    with pytest.raises(ValueError, match="cannot hold the fill"):
        Ragged(torch.ones(3).to(dtype), [0, 1, 3]).to_padded(fill)


def test_gradients_pass_through_padding():
    values = torch.ones(3, requires_grad=True)
    Ragged(values, [0, 1, 3]).to_padded()[0].sum().backward()
    assert values.grad.tolist() == [1, 1, 1]


def test_a_row_of_a_large_shared_ragged_is_a_private_copy_that_costs_little():
    shared = treepack.share({"t": Ragged(torch.zeros(20_000_000), np.arange(0, 20_000_001, 20))})
    assert peak_growth(lambda: shared["t"][5].add_(1)) < 5 * MB
    assert shared["t"][5].sum() == 0


def test_a_function_named_like_lightning_s_gets_the_real_rows():
    def _extract_batch_size(batch):
        return list(batch)

    rows = _extract_batch_size(Ragged(torch.arange(5), [0, 2, 5]))
    assert [row.tolist() for row in rows] == [[0, 1], [2, 3, 4]]


def test_pandas_takes_a_ragged_as_a_column_of_rows():
    import pandas as pd

    ragged, table = Ragged(np.arange(5), [0, 2, 5]), pd.DataFrame({"id": [7, 8]})
    table["rows"] = ragged
    for column in table["rows"], pd.Series(ragged), pd.DataFrame({"rows": ragged})["rows"]:
        assert [row.tolist() for row in column] == [[0, 1], [2, 3, 4]]
