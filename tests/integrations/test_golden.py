"""The adapters' golden frames still read as their expected values."""

import dataclasses

import pytest
import thinc.types
import torch
import transformers
from spacy.tokens import Doc, Span, SpanGroup, Token
from spacy.vectors import Vectors
from tokenizers import Encoding

import treepack
from golden.adapter_cases import ADAPTER_CASES
from golden.cases import FOLDER
from golden.surface import HEAVY_MODULES, breaks, describe, releases
from support.compare import assert_same

FACTS = {
    torch.Tensor: lambda it: (it.dtype, it.shape, it.requires_grad, _raw(it)),
    treepack.Ragged: lambda it: (it.values, it.offsets),
    Doc: lambda it: (
        it.to_json(),
        it.lang_,
        it.tensor,
        it.user_data,
        [token.vector for token in it],
    ),
    Token: lambda it: (it.i, it.doc.text),
    Span: lambda it: (it.start, it.end, it.label_, it.kb_id_, it.doc.text),
    SpanGroup: lambda it: (it.name, it.attrs, list(it)),
    Vectors: lambda it: (it.name, it.mode, it.data, dict(it.key2row)),
    thinc.types.Ragged | thinc.types.Padded: dataclasses.asdict,
    transformers.BatchEncoding: lambda it: (it.data, it.encodings, it.n_sequences),
    transformers.BatchFeature: lambda it: it.data,
    Encoding: lambda it: (it.ids, it.tokens, it.offsets, it.word_ids, it.sequence_ids),
    dict: lambda it: list(it.items()),
    list | tuple: list,
}


def _raw(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).tolist()


def facts(value):
    """`value` as plain data, with the type of each part."""
    for kind, facts_of in FACTS.items():
        if isinstance(value, kind):
            parts = facts_of(value)
            return type(value).__name__, [*map(facts, parts)] if type(parts) in (
                list,
                tuple,
            ) else facts(parts)
    return value


@pytest.mark.parametrize("case", ADAPTER_CASES, ids=lambda case: case.name)
def test_the_expected_value(case):
    assert_same(facts(treepack.load(case.path)), facts(case.expected()))


def test_shared_objects_are_one():
    first, second, *_ = treepack.load(FOLDER / "adapters/torch.tpk")["tensors"]
    assert first is second
    doc, token, span, group, _ = treepack.load(FOLDER / "adapters/spacy.tpk")
    assert doc is token.doc is span.doc is group.doc is doc.user_data["own"].doc


def test_every_frame_has_a_case():
    assert sorted(FOLDER.glob("adapters/*.tpk")) == sorted(case.path for case in ADAPTER_CASES)


@pytest.mark.parametrize("release", releases())
@pytest.mark.parametrize("module", sorted(HEAVY_MODULES))
def test_nothing_that_was_released_goes_or_changes(release, module):
    assert breaks(releases()[release][module], describe(module)) == []
