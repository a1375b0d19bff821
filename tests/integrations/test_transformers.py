"""Hugging Face's outputs, from the real BERT tokenizer and a small BERT."""

import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils import ModelOutput

import treepack
from support.compare import assert_same
from treepack import PackError, pack, unpack

TEXTS = ["Unbelievably short.", "A naïve résumé, from 東京, that runs a good deal longer."]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")


@pytest.fixture(scope="module")
def config():
    return transformers.BertConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )


def alignment(batch):
    return [
        (batch.word_ids(row), batch.sequence_ids(row), batch.tokens(row), batch[row].offsets)
        for row in range(len(batch.encodings))
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"text_pair": TEXTS[::-1], "return_offsets_mapping": True},
        {"return_tensors": "np"},
        {"return_tensors": "np", "padding": True},
        {"max_length": 6, "truncation": True, "return_overflowing_tokens": True},
    ],
)
def test_batch_encoding_keeps_its_word_ids(tokenizer, options):
    batch = tokenizer(TEXTS, **options)
    back = unpack(pack(batch))
    assert type(back) is transformers.BatchEncoding
    assert_same(back.data, batch.data)
    assert alignment(back) == alignment(batch)
    assert back.n_sequences == batch.n_sequences
    assert back.char_to_token(0, 3) == batch.char_to_token(0, 3) == 2


def test_batch_encoding_without_alignment(tokenizer):
    batch = tokenizer(TEXTS)
    assert not unpack(pack(transformers.BatchEncoding(batch.data))).is_fast
    assert alignment(unpack(pack(pickle.loads(pickle.dumps(batch))))) == alignment(batch)


def test_batch_feature():
    batch = transformers.BatchFeature({"pixel_values": np.ones((2, 3))})
    back = unpack(pack(batch))
    assert type(back) is type(batch)
    assert_same(vars(back), vars(batch) | {"data": batch.data})


@pytest.mark.parametrize("kind", ["BertModel", "BertForPreTraining"])
def test_model_outputs(tokenizer, config, kind):
    model = getattr(transformers, kind)(config).eval()
    batch = unpack(pack(tokenizer(TEXTS, padding=True, return_tensors="pt")))
    output = model(**batch, output_hidden_states=True)
    back = unpack(pack(output))
    assert type(back) is type(output)
    assert list(back) == list(output)
    assert back.attentions is None
    assert back.hidden_states is back["hidden_states"]
    torch.testing.assert_close(back.to_tuple(), output.to_tuple(), rtol=0, atol=0)


@dataclasses.dataclass
class Scored(ModelOutput):
    pairs: list | None = None
    score: float | None = None


def test_a_subclass_comes_back_as_it_was_left():
    output = Scored(score=1.0)
    # Its constructor would take a lone first field of pairs for items.
    output.pairs, output.score, output.note = [("score", 2.0)], None, "no field"
    output["extra"] = 3
    back = unpack(pack(output))
    assert type(back) is Scored
    assert list(back.items()) == list(output.items())
    assert vars(back) == vars(output)


def test_a_cache_is_refused_by_name():
    with pytest.raises(PackError, match="DynamicCache"):
        pack(Scored(pairs=transformers.DynamicCache(), score=1.0))


def test_a_new_process_loads_the_adapter_but_no_model_s_module(tokenizer, config, tmp_path):
    batch = tokenizer(TEXTS[0], return_tensors="pt")
    treepack.save([batch, BaseModelOutput(torch.ones(1))], tmp_path / "common")
    treepack.save(transformers.BertForPreTraining(config)(**batch), tmp_path / "bert")
    script = """if True:
        import treepack
        batch, output = treepack.load("common")
        print(batch.word_ids(), type(output).__name__)
        try:
            treepack.load("bert")
        except treepack.UnpackError as error:
            print(error)
    """
    output = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path)
    loaded, refusal = output.splitlines()
    assert loaded == f"{batch.word_ids()} BaseModelOutput"
    assert "import transformers.models.bert.modeling_bert" in refusal


def test_a_batch_packs_to_the_same_bytes_every_time(tokenizer):
    def encode():
        pair = ['"sequence_ranges":{"1":{},"0":{}}'] * 2
        return tokenizer(TEXTS, pair, max_length=12, truncation=True)

    assert len({pack(encode()) for _ in range(20)}) == 1
    assert alignment(unpack(pack(encode()))) == alignment(encode())
