"""Golden frames of the types that need heavy extras. A case must not change once it has a file."""

import numpy as np
import thinc.types
import tokenizers
import torch
import transformers
from spacy.lang.en import English
from spacy.tokens import Doc, Span, SpanGroup
from spacy.vectors import Vectors
from transformers.modeling_outputs import BaseModelOutput

from golden.cases import case, counting
from treepack import Ragged

ADAPTER_CASES = []


@case(ADAPTER_CASES, "adapters/torch")
def of_torch():
    tied = torch.arange(6.0).reshape(2, 3)
    raw = torch.tensor([0x12, 0x34], dtype=torch.uint8)
    return {
        "tensors": [tied, tied, torch.tensor(3), torch.tensor([True, False])],
        "narrow": (tied.to(torch.bfloat16), tied.to(torch.float8_e4m3fn)),
        "torch's alone": raw.view(torch.float4_e2m1fn_x2),
        "autograd": (torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.zeros(2))),
        "values": (torch.Size([2, 3]), torch.float16, torch.device("cuda", 1)),
    }


@case(ADAPTER_CASES, "adapters/spacy")
def of_spacy():
    doc = Doc(
        English().vocab,
        words=["Ann", "sees", "東京", "."],
        spaces=[True, True, False, False],
        lemmas=["Ann", "see", "東京", "."],
        pos=["PROPN", "VERB", "PROPN", "PUNCT"],
        tags=["NNP", "VBZ", "NNP", "."],
        morphs=["Number=Sing", "Person=3|Tense=Pres", "", ""],
        heads=[1, 1, 1, 1],
        deps=["nsubj", "ROOT", "dobj", "punct"],
        ents=["B-PERSON", "O", "B-GPE", "O"],
    )
    doc.cats, doc.tensor = {"NEWS": 0.75}, counting("f4", 4, 2)
    spans = [Span(doc, 0, 2, "X", kb_id="Q1")]
    doc.spans["key"] = SpanGroup(doc, name="name", attrs={"score": 1}, spans=spans)
    doc.user_data["own"] = doc[1]
    vectors = Vectors(data=counting("f4", 2, 3), keys=["cat", "dog"], name="pets")
    return [doc, doc[2], doc[1:3], doc.spans["key"], vectors]


@case(ADAPTER_CASES, "adapters/thinc")
def of_thinc():
    lengths, order = np.array([2, 1], "i4"), np.array([0, 1], "i4")
    ragged = thinc.types.Ragged(counting("f4", 3, 2), lengths)
    return ragged, thinc.types.Padded(
        counting("f4", 2, 2, 1), lengths.copy(), lengths.copy(), order
    )


@case(ADAPTER_CASES, "adapters/transformers")
def of_transformers():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    encoding = tokenizer.encode("a b c")
    return [
        transformers.BatchEncoding({"input_ids": [encoding.ids]}, [encoding], n_sequences=1),
        transformers.BatchFeature({"pixel_values": counting("f4", 1, 2, 2)}),
        BaseModelOutput(last_hidden_state=torch.ones(1, 2)),
    ]


@case(ADAPTER_CASES, "adapters/torch_state_dict")
def of_a_state_dict():
    model = torch.nn.BatchNorm1d(2)
    rows = Ragged(torch.arange(5), [0, 2, 5])
    return {
        "state": model.state_dict(),
        "transposed": torch.arange(6).reshape(2, 3).T,
        "rows": rows,
    }


@case(ADAPTER_CASES, "adapters/spacy_own_parts")
def of_own_parts():
    doc = Doc(English().vocab, words=["a", "rose", "is"])
    group = SpanGroup(doc, name="name", spans=[doc[0:2]])
    doc.user_data["parts"] = {"span": doc[1:3], "group": group}
    floret = Vectors(data=counting("f4", 4, 2), mode="floret", minn=2, maxn=3, hash_count=2)
    return [doc, floret, Vectors(shape=(3, 2), name="not full")]


@case(ADAPTER_CASES, "adapters/transformers_pairs")
def of_pairs():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(4)
    encoding = tokenizer.encode("a b a", "b b c")
    return [
        transformers.BatchEncoding({"input_ids": [encoding.ids]}, [encoding], n_sequences=2),
        transformers.BatchEncoding({"input_ids": torch.tensor([[1, 2]])}),
    ]


@case(ADAPTER_CASES, "adapters/spacy_word_vectors")
def of_word_vectors():
    vocab = English().vocab
    vocab.vectors = Vectors(data=counting("f4", 3, 2), keys=["a", "rose", "thorn"], name="flowers")
    return Doc(vocab, words=["a", "rose", "is"])
