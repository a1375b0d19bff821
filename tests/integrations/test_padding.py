"""Dense batches, nested tensors, and the trainers that take a `Ragged`."""

import collections
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from treepack import Ragged
from treepack.torch import collate

Pair = collections.namedtuple("Pair", "ids label")
SAMPLES = [
    {"ids": [1, 2, 3], "inner": {"audio": np.ones((1, 2), "f4")}, "label": 1, "text": "a"},
    {"ids": [4], "inner": {"audio": np.ones((2, 2), "f4")}, "label": 0, "text": "b"},
]


def batch_of(samples, **options):
    [batch] = DataLoader(samples, len(samples), num_workers=1, collate_fn=collate(**options))
    return batch


def test_one_fill_pads_every_field():
    batch = batch_of(SAMPLES, pad=0)
    assert batch["ids"].tolist() == [[1, 2, 3], [4, 0, 0]]
    assert batch["inner"]["audio"].tolist() == [[[1, 1], [0, 0]], [[1, 1], [1, 1]]]
    assert (batch["label"].tolist(), batch["text"]) == ([1, 0], ["a", "b"])


def test_fields_are_named_at_any_depth():
    batch = batch_of(SAMPLES, pad={"audio": -1.5}, ragged=["ids"])
    assert batch["inner"]["audio"][0, 1].tolist() == [-1.5, -1.5] and type(batch["ids"]) is Ragged
    batch = batch_of(SAMPLES, pad=0, ragged=["audio"])
    assert type(batch["inner"]["audio"]) is Ragged and batch["ids"].shape == (2, 3)


def test_equal_lengths_change_nothing():
    samples = [{"a": [1, 2, 3], "b": [1, 2, 3], "c": np.ones(3, "u1")}] * 2
    batch = batch_of(samples, pad={"a": -1}, ragged={"b"})
    assert batch["a"].tolist() == [[1, 2, 3]] * 2 and type(batch["b"]) is Ragged
    assert batch_of(samples, pad=-100)["c"].shape == (2, 3)
    assert batch_of([{"a": []}] * 2, pad=0)["a"].shape == (2, 0)


@pytest.mark.parametrize(("kind", "name"), [(Pair._make, "ids"), (tuple, 0), (list, 0)])
def test_fields_of_tuples(kind, name):
    ids, labels = batch_of([kind([[1, 2], 0]), kind([[3], 1])], pad={name: 9})
    assert (ids.tolist(), labels.tolist()) == ([[1, 2], [3, 9]], [0, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad": {"idz": 0}}, "'idz', which these samples lack"),
        ({"ragged": ["idz"]}, "'idz', which these samples lack"),
        ({"pad": {"text": 0}}, "'text' cannot be padded"),
        ({"pad": {"ids": 0.5}}, "cannot hold the fill"),
        ({"pad": {"ids": 0}, "ragged": ["ids"]}, "both ragged and padded"),
        ({"pad": 0, "fn": list}, "only without fn"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        batch_of(SAMPLES[:1], **options)


def test_a_pickled_collate_keeps_its_padding():
    assert (
        pickle.loads(pickle.dumps(collate(pad={"ids": 7, "audio": 0})))(SAMPLES)["ids"][1, 2] == 7
    )


class Table(dict):
    pass


class Homemade:
    def __init__(self, tensor):
        self.tensor = tensor


@pytest.mark.parametrize("cls", [Table, collections.UserDict])
def test_the_loader_delivers_what_the_stock_one_does(cls):
    samples = [cls(x=np.full(2, n)) for n in range(2)]
    [stock] = DataLoader(samples, 2, num_workers=1)
    ours = batch_of(samples)
    assert type(ours) is type(stock) is cls and torch.equal(ours["x"], stock["x"])
    assert batch_of([Homemade(torch.ones(2))], fn=list)[0].tensor.tolist() == [1, 1]


@pytest.mark.parametrize("library", [np, torch])
def test_to_nested(library):
    ragged = Ragged(library.ones((5, 2)), [0, 2, 2, 5])
    nested = ragged.to_nested()
    assert nested.layout is torch.jagged and [len(row) for row in nested.unbind()] == [2, 0, 3]
    ragged.values[0, 0] = 7
    assert nested.values()[0, 0] == 7
    with pytest.raises(ValueError, match="one ragged level"):
        Ragged(ragged, [0, 3]).to_nested()


def test_gradients_flow_through_to_nested():
    values = torch.ones(3, requires_grad=True)
    (Ragged(values, [0, 1, 3]).to_nested() * 2).values().sum().backward()
    assert values.grad.tolist() == [2, 2, 2]


UNEVEN = [
    {"tokens": np.ones(size, "f4"), "loss": loss}
    for size, loss in [(99, 1.0), (2, 1.0), (2, 0.0), (3, 0.0)]
]


def test_accelerate_moves_a_ragged():
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader

    loader = DataLoader(UNEVEN, 2, num_workers=1, collate_fn=collate(ragged=["tokens"]))
    assert [len(batch["tokens"]) for batch in Accelerator(cpu=True).prepare(loader)] == [2, 2]
    batch, _ = prepare_data_loader(loader, torch.device("meta"), put_on_device=True)
    assert batch["tokens"].values.is_meta and batch["tokens"].lengths.tolist() == [99, 2]


def test_even_lengths_decide_nothing():
    assert collate(pad={"x": 0})([{"x": (1, 2)}, {"x": (3, 4)}])["x"].tolist() == [[1, 2], [3, 4]]
    with pytest.raises(ValueError, match="'x' cannot be padded.*-100"):
        collate(pad={"x": -100})([{"x": np.ones(2, "u1")}] * 2)
    with pytest.raises(TypeError, match="fill value"):
        collate(pad=["x"])
