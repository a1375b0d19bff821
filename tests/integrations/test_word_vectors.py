"""A `Doc` that is unpacked with no vocab has the vectors of its own words."""

import numpy as np
import pytest
import spacy
from spacy.tokens import Doc
from spacy.vectors import Vectors

from treepack import pack, unpack

WORDS = [f"w{number}" for number in range(500)]


def pipeline(seed=0, words=WORDS, **options):
    nlp, table = spacy.blank("en"), np.random.default_rng(seed).random((len(WORDS), 8), "f")
    nlp.vocab.vectors = Vectors(data=table, keys=words, **options)
    return nlp


def vectors_in(doc):
    tokens = [(token.has_vector, token.vector.tolist()) for token in doc]
    return tokens, doc[1:].vector.tolist(), doc.vector.tolist()


@pytest.mark.parametrize("text", ["w1 W2 other w1", "none known"])
@pytest.mark.parametrize(
    "options", [{}, {"attr": "LOWER"}, {"words": None, "mode": "floret", "minn": 2, "maxn": 3}]
)
def test_tokens_spans_and_docs_have_their_vectors(text, options):
    nlp = pipeline(**options)
    frame = pack(nlp(text))
    assert len(frame) < 2000
    for back in unpack(frame), unpack(pack(unpack(frame))):
        assert vectors_in(back) == vectors_in(nlp(text))
    assert unpack(frame, context={"vocab": nlp.vocab}).vocab is nlp.vocab


def test_the_docs_of_one_pipeline_share_a_vocab():
    nlp = pipeline(name="shared")
    docs = [unpack(pack(nlp(word))) for word in WORDS[:2]]
    early = docs[0][0].vector
    docs += unpack(pack(list(nlp.pipe(WORDS[2:]))))
    assert vectors_in(Doc.from_docs(docs)) == vectors_in(nlp(" ".join(WORDS)))
    assert early.tolist() == nlp.vocab["w0"].vector.tolist()


def test_pipelines_that_disagree_do_not_change_each_other_s_docs():
    pipelines = pipeline(), pipeline(1), pipeline(1, WORDS[:2]), pipeline(1), spacy.blank("en")
    docs = [unpack(pack(nlp("w0 w1 w2"))) for nlp in pipelines]
    assert list(map(vectors_in, docs)) == [vectors_in(nlp("w0 w1 w2")) for nlp in pipelines]


def test_retokenizing_adds_a_vector():
    nlp = pipeline(name="merged")
    docs = unpack(pack(nlp("w0 w1 w2"))), nlp("w0 w1 w2")
    for doc in docs:
        with doc.retokenize() as retokenizer:
            retokenizer.merge(doc[:2])
    assert vectors_in(unpack(pack(nlp("w3 w4")))) == vectors_in(nlp("w3 w4"))
    assert vectors_in(docs[0]) == vectors_in(docs[1])
