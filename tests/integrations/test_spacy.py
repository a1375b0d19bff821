"""spaCy's and thinc's objects, from the trained English pipeline."""

import gc
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import spacy
import thinc.api
import thinc.types
from spacy.tokens import Doc, Span, SpanGroup, Token
from spacy.vectors import Vectors
from spacy.vocab import Vocab

import treepack
from support.compare import assert_same
from treepack import PackError, UnpackError, pack, unpack

TEXT = "Apple isn't buying a U.K. startup for $1 billion.  Tim Cook flew to 東京 on Monday.\n"
TOKEN_ATTRIBUTES = """text whitespace_ idx lemma_ norm_ lower_ shape_ pos_ tag_ dep_ ent_type_
    ent_iob_ ent_kb_id ent_id is_sent_start is_stop like_num lang_ n_lefts""".split()  # noqa: SIM905

for kind in Doc, Span, Token:
    kind.set_extension("note", default=None, force=True)


@pytest.fixture(scope="module")
def nlp(en_core_web_sm):
    return spacy.load(en_core_web_sm)


@pytest.fixture
def doc(nlp):
    doc = nlp(TEXT)
    spans = [Span(doc, 0, 1, "FIRM", kb_id="Q312", span_id="apple"), doc[0:4], doc[2:2]]
    doc.spans["key"] = SpanGroup(doc, name="name", attrs={"scores": np.ones(3)}, spans=spans)
    doc.cats, doc.sentiment = {"NEWS": 0.75}, 0.5
    doc._.note, doc[1]._.note, doc[0:4]._.note = "doc", ("token", 1), ["span"]
    doc[0].ent_kb_id_, doc[0].ent_id_ = "Q312", "apple"
    return doc


def token_facts(token):
    facts = {name: getattr(token, name) for name in TOKEN_ATTRIBUTES}
    family = [token.head, token.left_edge, token.right_edge, *token.children]
    return facts, [each.i for each in family], token.morph.to_dict(), token._.note


def span_facts(span):
    return (
        span.text,
        span.start,
        span.end,
        span.label,
        span.label_,
        span.kb_id,
        span.id,
        span._.note,
    )


def group_facts(group):
    return group.name, group.attrs, list(map(span_facts, group))


def doc_facts(doc):
    return {
        "tokens": list(map(token_facts, doc)),
        "ents": list(map(span_facts, doc.ents)),
        "spans": {key: group_facts(group) for key, group in doc.spans.items()},
        "rest": (doc.text, doc.cats, doc.sentiment, doc.has_unknown_spaces, doc.tensor, doc._.note),
    }


def parsed_facts(doc):
    return doc_facts(doc), list(map(span_facts, [*doc.sents, *doc.noun_chunks])), doc.vector


def facts_of_frame(frame):
    token, span, group = unpack(frame)
    assert token.doc is span.doc is group.doc
    return parsed_facts(token.doc), token_facts(token), span_facts(span), group_facts(group)


def test_everything_is_there_in_another_process(doc):
    token, span, group = doc[3], doc.ents[0], doc.spans["key"]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = pool.submit(facts_of_frame, pack([token, span, group])).result()
    assert list(token.children)
    assert_same(
        found, (parsed_facts(doc), token_facts(token), span_facts(span), group_facts(group))
    )


def test_each_doc_is_stored_once(doc, nlp):
    other = nlp("Another one.")
    frame = pack([*doc, other[0], *doc.ents, {"doc": doc}])
    assert len(frame) < len(pack([doc, other])) + 1000
    back = unpack(frame)
    assert {id(part.doc) for part in back[:-1]} == {id(back[-1]["doc"]), id(back[len(doc)].doc)}
    assert back[len(doc)].doc.text == "Another one."


def test_a_view_reaches_one_token(doc):
    token = treepack.view(pack({"tokens": list(doc)}))["tokens"].unpack()[3]
    assert token_facts(token) == token_facts(doc[3])


def test_a_lone_group_keeps_its_doc(doc):
    group = unpack(pack(doc.spans["key"]))
    gc.collect()
    assert_same(group_facts(group), group_facts(doc.spans["key"]))


def test_packing_changes_nothing_and_is_repeatable(doc):
    doc.user_data["token"] = doc[1]
    before = doc_facts(doc)
    frame = pack(doc)
    assert_same(doc_facts(doc), before)
    assert doc.user_data["token"] == doc[1]
    assert pack(unpack(frame)) == frame


def test_a_doc_s_data_may_hold_its_own_parts(doc, nlp):
    doc.user_data["own"] = {doc[1]: [doc.ents[0], (doc, {doc[2]})], "group": doc.spans["key"]}
    doc.user_data["other"] = nlp("Another one.")[1]
    doc.spans["key"].attrs["head"] = doc[3]
    back = unpack(pack(doc))
    own = back.user_data["own"]
    assert own[back[1]] == [back.ents[0], (back, {back[2]})]
    assert list(own["group"]) == list(back.spans["key"])
    assert own["group"].attrs["head"] == back.spans["key"].attrs["head"] == back[3]
    assert back.user_data["other"].doc.text == "Another one."


def partly_parsed(vocab):
    words, deps = list("abcd"), ["nsubj", "ROOT", None, None]
    doc = Doc(vocab, words, heads=[1, 1, None, None], deps=deps)
    return doc.from_array(["SENT_START"], np.array([1, 0, 1, 0], np.uint64))


def heads_without_labels(vocab):
    doc = Doc(vocab, list("abc"))
    doc[0].head = doc[2]
    return doc


def unknown_hashes(vocab):
    doc = Doc(vocab, list("abc"))
    doc[0].ent_kb_id, doc[1].ent_id = 2**63 + 5, 7
    doc.spans["ids"] = [Span(doc, 0, 1, span_id=number) for number in [*range(500), 10**12]]
    return doc


@pytest.mark.parametrize(
    "make",
    [
        Doc,
        lambda vocab: Doc(vocab, ["one"]),
        lambda vocab: Doc(vocab, ["NOUN", "_", " ", "a\0b"], [False, True, False, False]),
        lambda vocab: Doc(vocab, list("abc"), morphs=["", "Case=Nom", "A=b,c"]),
        lambda vocab: Doc(vocab, list("abc"), sent_starts=[True, None, True]),
        lambda vocab: Doc(vocab, list("abc"), ents=["B-X", None, "O"]),
        lambda vocab: Doc(vocab, [f"word{n}" for n in range(400)]),
        lambda vocab: Doc(Vocab(), ["Bare"]),
        lambda vocab: spacy.blank("de")("Zwei Häuser und ein Baum."),
        partly_parsed,
        heads_without_labels,
        unknown_hashes,
    ],
)
def test_unusual_docs(nlp, make):
    doc = make(nlp.vocab)
    back = unpack(pack(doc))
    assert_same(doc_facts(back), doc_facts(doc))
    for name in "DEP", "MORPH", "SENT_START", "ENT_IOB", "TAG":
        for whole in False, True:
            had = doc.has_annotation(name, require_complete=whole)
            assert back.has_annotation(name, require_complete=whole) == had


def test_vectors_that_were_set_are_kept(doc):
    doc.vector = np.arange(3.0)
    back = unpack(pack(Span(doc, 0, 2, vector=np.arange(2.0))))
    assert (back.vector.tolist(), back.doc.vector.tolist()) == ([0, 1], [0, 1, 2])


def test_the_pipeline_can_go_on_with_an_unpacked_doc(nlp):
    half = nlp(TEXT, disable=["ner"])
    back = nlp.get_pipe("ner")(unpack(pack(half), context={"vocab": nlp.vocab}))
    assert back.vocab is nlp.vocab
    assert_same(doc_facts(back), doc_facts(nlp(TEXT)))
    with back.retokenize() as retokenizer:
        retokenizer.merge(back[1:3])
    assert back[1].text == "isn't"


def test_a_vocab_of_another_language_is_refused(doc):
    with pytest.raises(UnpackError, match="'en'.*'de'"):
        unpack(pack(doc), context={"vocab": spacy.blank("de").vocab})


@pytest.mark.parametrize("lang", ["custom", "en.examples", "..cli", "punctuation"])
def test_only_a_shipped_language_is_imported(lang):
    vocab = Vocab(lex_attr_getters={spacy.attrs.LANG: lambda _: lang})
    frame = pack(Doc(vocab, ["word"]))
    modules = set(sys.modules)
    with pytest.raises(UnpackError, match="ships no language.*context="):
        unpack(frame)
    assert not {name for name in set(sys.modules) - modules if name.startswith("spacy")}
    assert unpack(frame, context={"vocab": vocab}).text == "word "


@pytest.mark.parametrize("hooks", ["user_hooks", "user_span_hooks", "user_token_hooks"])
def test_hooks_are_refused_by_name(doc, hooks):
    getattr(doc, hooks)["vector"] = len
    with pytest.raises(PackError, match=rf"{hooks} \['vector'\]"):
        pack(doc[0])


def test_what_else_cannot_be_kept_is_refused_by_name(doc, nlp):
    for thing in nlp.vocab, nlp.vocab["word"], doc[0].morph:
        with pytest.raises(PackError, match=type(thing).__name__):
            pack(thing)
    doc.noun_chunks_iterator = len
    with pytest.raises(PackError, match="noun_chunks_iterator"):
        pack(doc)


def test_a_span_left_behind_by_retokenizing_is_refused(nlp):
    doc = nlp.make_doc("a b c d")
    doc.spans["last"] = [doc[3:4]]
    held = nlp.make_doc("a b c d")[2:4]
    for each in doc, held.doc:
        with each.retokenize() as retokenizer:
            retokenizer.merge(each[0:3])
    with pytest.raises(PackError, match="start 3 and end 4"):
        pack(doc)
    with pytest.raises(PackError, match="span 2:4 is outside"):
        pack(held)


def test_docs_that_hold_each_other_are_a_cycle(nlp):
    first, second = nlp.make_doc("a"), nlp.make_doc("b")
    first.user_data["next"], second.user_data["next"] = second[0], first[0]
    with pytest.raises(PackError, match="cycle|itself"):
        pack(first)


def test_damaged_frames_raise_or_give_a_usable_doc(doc):
    doc.tensor = doc.tensor[:, :1]
    frame, rng, refused = pack([doc[1], doc.ents[0]]), np.random.default_rng(0), 0
    for position in rng.integers(48, len(frame), 1500):
        damaged = bytearray(frame)
        damaged[position] = rng.integers(256)
        try:
            tree = unpack(damaged)
        except UnpackError:
            refused += 1
            continue
        # A damaged tag can turn the list into another value.
        parts = tree if isinstance(tree, list | tuple) else [tree]
        for token in (part for part in parts if isinstance(part, Token)):
            assert all(0 <= each.head.i < len(token.doc) for each in token.doc)
            assert all(isinstance(each.pos_, str) for each in token.doc)
    assert refused > 100


def table():
    vectors = Vectors(data=np.arange(12, dtype="f").reshape(4, 3), name="table", attr="LOWER")
    for row, word in enumerate(["cat", "dog", "東京"]):
        vectors.add(vectors.strings.add(word), row=row)
    return vectors


def test_vectors_view_the_frame():
    frame = pack([table()] * 2)
    back, again = unpack(frame)
    assert back is again
    assert np.shares_memory(back.data, np.frombuffer(frame, np.uint8))
    assert (back.name, back.attr, back.key2row) == ("table", table().attr, table().key2row)
    keys, _, _ = back.most_similar(np.array([[3, 4, 5]], "f"))
    assert back.strings[keys[0, 0]] == "dog"
    nlp = spacy.blank("en")
    nlp.vocab.vectors = back
    assert nlp("DOG")[0].vector.tolist() == [3, 4, 5]


def test_vectors_keep_their_free_rows():
    vectors = Vectors(shape=(2, 3))
    vectors.add("cat", vector=np.ones(3))
    back = unpack(pack(vectors), copy=True)
    assert back.add("dog", vector=np.ones(3)) == 1
    assert back.is_full


def test_floret_vectors():
    data = np.random.default_rng(0).random((50, 4), "f")
    options = {"minn": 2, "maxn": 3, "hash_count": 2, "hash_seed": 7, "bow": "[", "eow": "]"}
    vectors = Vectors(data=data, mode="floret", **options)
    assert_same(unpack(pack(vectors)).get_batch(["unseen"]), vectors.get_batch(["unseen"]))


@pytest.mark.parametrize("shape", [(5,), (5, 3), (5, 2, 3), (0, 3)])
def test_thinc_ragged(shape):
    lengths = np.array([2, 0, 3] if shape[0] else [], "i")
    ragged = thinc.types.Ragged(np.arange(np.prod(shape), dtype="f").reshape(shape), lengths)
    back = unpack(pack(ragged))
    assert_same(back, ragged)
    assert_same(back.dataXd, ragged.dataXd)


def test_thinc_s_kernels_accept_what_comes_back():
    ops = thinc.api.NumpyOps()
    ragged = unpack(pack(thinc.types.Ragged(np.ones((3, 2), "f"), np.array([1, 2], "i"))))
    assert ops.reduce_sum(ragged.data, ragged.lengths).tolist() == [[1, 1], [2, 2]]
    padded = ops.list2padded([np.ones((1, 2), "f"), np.ones((3, 2), "f")])
    assert_same(unpack(pack(padded)), padded)
