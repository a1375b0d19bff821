import copy
import pickle

import numpy as np
import pytest

from support.compare import assert_same
from treepack.ragged import Ragged


@pytest.fixture
def ragged():
    return Ragged(np.arange(6, dtype=np.int32), [0, 2, 2, 5, 6])


def rows(ragged):
    return [rows(row) if isinstance(row, Ragged) else row.tolist() for row in ragged]


def test_rows_are_views_of_the_values(ragged):
    assert len(ragged) == 4
    assert rows(ragged) == [[0, 1], [], [2, 3, 4], [5]]
    assert_same(ragged.lengths, np.array([2, 0, 3, 1], np.int64))
    assert_same(ragged.to_list(), [ragged[0], ragged[np.uint8(1)], ragged[-2], ragged[-1]])
    ragged[2][0] = 99
    assert ragged.values[2] == 99


@pytest.mark.parametrize(("index", "error"), [(4, IndexError), (-5, IndexError), (1.0, TypeError)])
def test_bad_index(ragged, index, error):
    with pytest.raises(error):
        ragged[index]


@pytest.mark.parametrize("step", [None, 2, -1])
def test_slices_behave_as_a_list_does(ragged, step):
    bounds = [None, *range(-6, 7)]
    for start in bounds:
        for stop in bounds:
            part = ragged[start:stop:step]
            assert rows(part) == rows(ragged)[start:stop:step]
            assert part.values.dtype == np.int32


def test_a_slice_is_a_trimmed_view(ragged):
    part = ragged[2:3]
    assert part.offsets.tolist() == [0, 3]
    assert part.values.tolist() == [2, 3, 4]
    assert np.shares_memory(part.values, ragged.values)


@pytest.mark.parametrize(
    ("offsets", "error", "words"),
    [
        ([], ValueError, r"n\+1"),
        ([[0, 1]], ValueError, "one dimension"),
        ([0.0, 1.0], TypeError, "integers"),
        ([0, 3, 2], ValueError, "row 1 runs from 3 to 2"),
        ([-1, 2], ValueError, "outside the 4 values"),
        ([0, 5], ValueError, "outside the 4 values"),
        (np.array([0, 2**63], np.uint64), ValueError, "offsets"),
    ],
)
def test_bad_offsets(offsets, error, words):
    with pytest.raises(error, match=words):
        Ragged(np.arange(4), offsets)


def test_bad_values():
    with pytest.raises(TypeError, match="not list"):
        Ragged([1, 2], [0, 2])
    with pytest.raises(ValueError, match="rank 1"):
        Ragged(np.array(1), [0])


def test_offsets_cannot_be_changed_afterwards():
    offsets = np.array([0, 1, 4])
    ragged = Ragged(np.arange(4), offsets)
    offsets[1] = 10**9
    with pytest.raises(ValueError, match="read-only"):
        ragged.offsets[1] = 10**9
    with pytest.raises(ValueError, match="WRITEABLE"):
        ragged.offsets.flags.writeable = True
    with pytest.raises(AttributeError):
        ragged.offsets = offsets
    assert rows(ragged) == [[0], [1, 2, 3]]


def test_from_arrays_keeps_dtype_and_trailing_shape():
    arrays = [np.ones((n, 3), ">f4") for n in (2, 0, 1)]
    assert_same(Ragged.from_arrays(iter(arrays)).to_list(), arrays)


def test_from_arrays_keeps_masks():
    arrays = [np.ma.array([1, 2], mask=[0, 1]), np.ma.array([3], mask=[1])]
    assert_same(Ragged.from_arrays(arrays).to_list(), arrays)


def test_from_no_arrays():
    assert Ragged.from_arrays([]).to_list() == []


@pytest.mark.parametrize("odd", [np.ones(2, "f4"), np.ones((2, 1)), np.array(1.0), [1.0], None])
def test_from_arrays_names_the_unlike_row(odd):
    with pytest.raises((TypeError, ValueError), match="row 2"):
        Ragged.from_arrays([np.ones(1), np.ones(3), odd])


def test_nested(ragged):
    nested = Ragged(ragged, [0, 1, 1, 4])
    assert rows(nested) == [[[0, 1]], [], [[], [2, 3, 4], [5]]]
    assert rows(nested[::-2]) == rows(nested)[::-2]
    assert_same(Ragged.from_arrays(nested.to_list()), nested)
    assert repr(nested) == "Ragged(3 rows of Ragged(4 rows of int32[6]))"


def test_to_padded(ragged):
    padded, mask = ragged.to_padded(fill=-1)
    assert_same(padded, np.array([[0, 1, -1], [-1, -1, -1], [2, 3, 4], [5, -1, -1]], np.int32))
    assert_same(mask, padded >= 0)


def test_to_padded_with_trailing_axes_and_no_rows():
    padded, mask = Ragged(np.ones((3, 4)), [0, 1, 3]).to_padded()
    assert (padded.shape, mask.shape, padded.sum()) == ((2, 2, 4), (2, 2), 12)
    assert Ragged(np.ones((3, 4)), [0]).to_padded()[0].shape == (0, 0, 4)


def test_to_padded_nested(ragged):
    padded, mask = Ragged(ragged, [0, 1, 4]).to_padded(fill=-1)
    assert padded.shape == (2, 3, 3)
    assert padded[1, 1].tolist() == [2, 3, 4]
    assert_same(mask, padded >= 0)
    assert_same(padded[mask], ragged.values)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickle_and_copy(ragged, protocol):
    nested = Ragged(ragged, [0, 1, 4])
    assert_same(pickle.loads(pickle.dumps(nested, protocol)), nested)
    assert_same(copy.deepcopy(nested), nested)


def test_host_values_stay_put(ragged):
    assert ragged.to("cpu").values is ragged.values
    assert ragged.pin_memory().values is ragged.values


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1"])
def test_unknown_device(ragged, device):
    with pytest.raises(ValueError, match="cuda:N"):
        ragged.to(device)


def test_padding_to_a_length_on_either_side():
    ragged = Ragged(np.arange(1, 4), [0, 1, 3, 3])
    padded, mask = ragged.to_padded(length=3, side="left")
    assert padded.tolist() == [[0, 0, 1], [0, 2, 3], [0, 0, 0]] and (mask == (padded > 0)).all()
    assert ragged.to_padded(9, length=3)[0][1].tolist() == [2, 3, 9]
    nested = Ragged(ragged, [0, 1, 3]).to_padded(side="left")[0]
    assert nested.tolist() == [[[0, 0], [0, 1]], [[2, 3], [0, 0]]]
    with pytest.raises(ValueError, match="row 1, which has 2 values"):
        ragged.to_padded(length=1)
    with pytest.raises(ValueError, match="side must be"):
        ragged.to_padded(side="both")
