"""Given batches that hold a `Ragged`, Lightning logs the right mean."""

import dataclasses
import importlib
import inspect

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from treepack import Ragged
from treepack.torch import collate

pytestmark = pytest.mark.filterwarnings("ignore")

# In batches of 3, the last is short, and neither's first row is as long as the batch.
SAMPLES = [
    {"tokens": np.ones(length, "f4"), "loss": loss}
    for length, loss in [(99, 1.0), (2, 1.0), (2, 1.0), (5, 0.0)]
]
BATCH_MEANS, MEAN = [1.0, 0.0], 0.75


@dataclasses.dataclass
class Pair:
    first: object
    second: object


CONTAINERS = {"dict": lambda a, b: {"a": a, "b": b}, "tuple": lambda *pair: pair, "dataclass": Pair}
each_container = pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
each_library = pytest.mark.parametrize("convert", [torch.from_numpy, np.asarray])


def logged_mean(collate_fn, package="lightning.pytorch", size_of=lambda batch: None, workers=0):
    lightning = importlib.import_module(package)

    class Model(lightning.LightningModule):
        def validation_step(self, batch, index):
            self.log("loss", BATCH_MEANS[index], on_epoch=True, batch_size=size_of(batch))

    trainer = lightning.Trainer(
        accelerator="cpu", logger=False, enable_progress_bar=False, enable_checkpointing=False
    )
    loader = DataLoader(SAMPLES, 3, num_workers=workers, collate_fn=collate_fn)
    return trainer.validate(Model(), loader, verbose=False)[0]["loss"]


def tokens(samples, convert=torch.from_numpy):
    return Ragged.from_arrays(convert(sample["tokens"]) for sample in samples)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_batches_from_collate(package):
    assert logged_mean(collate(ragged=["tokens"]), package, workers=1) == MEAN


@each_library
@each_container
@pytest.mark.parametrize("step", [1, -1], ids=["first", "last"])
def test_a_tensor_beside_the_ragged_gives_the_size(container, convert, step):
    def make_batch(samples):
        return container(*[tokens(samples, convert), torch.zeros(len(samples))][::step])

    assert logged_mean(make_batch) == MEAN


@each_library
@pytest.mark.parametrize(
    "container", [lambda a, _: a, *CONTAINERS.values()], ids=["alone", *CONTAINERS]
)
def test_a_ragged_gives_the_size(container, convert):
    assert logged_mean(lambda samples: container(*[tokens(samples, convert)] * 2)) == MEAN


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("shape", [(), (7,)])
def test_a_later_tensor_that_is_not_per_sample_is_ignored(shape, package):
    assert logged_mean(lambda samples: [tokens(samples), torch.ones(shape)], package) == MEAN


def test_without_the_added_case_lightning_asks_for_the_size(monkeypatch):
    from lightning.pytorch.utilities import data
    from lightning.pytorch.utilities.exceptions import MisconfigurationException

    monkeypatch.setattr(data, "_extract_batch_size", inspect.unwrap(data._extract_batch_size))
    with pytest.raises(MisconfigurationException, match=r"self\.log\(\.\.\., batch_size="):
        data.extract_batch_size({"tokens": tokens(SAMPLES)})


def test_the_size_can_be_passed():
    assert logged_mean(tokens, size_of=len) == MEAN


@each_container
def test_a_ragged_is_moved_to_the_device(container):
    from lightning.pytorch import LightningModule

    batch = container(tokens(SAMPLES), None)
    moved = LightningModule().transfer_batch_to_device(batch, torch.device("meta"), 0)
    fields = vars(moved) if type(moved) is Pair else moved
    ragged, _ = fields.values() if type(fields) is dict else fields
    assert ragged.values.is_meta and ragged.lengths.tolist() == [99, 2, 2, 5]
