"""Real text through BERT's tokenizer in four workers, epoch after epoch."""

import gc
import re
from pydoc_data.topics import topics

import psutil
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

import treepack
from support.batches import assert_same_batch
from support.memory import MB
from treepack.torch import collate

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

# The batch at which each epoch is left.
EPOCHS = (None, 5, None, 5, None)


class Tokenize:
    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")

    def __call__(self, texts):
        return self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")


def footprint():
    gc.collect()
    processes = [psutil.Process(), *psutil.Process().children()]
    return {
        "private": sum(process.memory_full_info().uss for process in processes),
        "descriptors": sum(process.num_fds() for process in processes),
    }


@pytest.mark.parametrize("persistent", [False, True])
def test_batches_equal_the_stock_loader_s_and_nothing_grows(persistent):
    sentences, tokenize = re.split(r"(?<=[.?!])\s+", " ".join(topics.values())), Tokenize()
    options = {"batch_size": 32, "num_workers": 4, "timeout": 60}
    expected = [
        ({key: tensor.clone() for key, tensor in batch.items()}, batch.word_ids(0))
        for batch in DataLoader(sentences, collate_fn=tokenize, **options)
    ]
    loader = DataLoader(
        treepack.share(sentences),
        collate_fn=collate(tokenize),
        persistent_workers=persistent,
        **options,
    )
    footprints = []
    for stop in EPOCHS:
        for number, (batch, (tensors, word_ids)) in enumerate(zip(loader, expected, strict=True)):
            assert list(batch) == list(tensors)
            assert all(torch.equal(batch[key], tensors[key]) for key in tensors)
            assert_same_batch(batch.word_ids(0), word_ids)
            if number == stop:
                break
        del batch
        if stop is None:
            footprints.append(footprint() | loader.collate_fn._pool.usage())
    first, *_, last = footprints
    assert last["descriptors"] <= first["descriptors"]
    assert last["private"] < 1.1 * first["private"] + 20 * MB
    assert last["committed"] < first["committed"] + 20 * MB
    assert last["in_use"] == 0
