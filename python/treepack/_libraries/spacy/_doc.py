"""Stores a `Doc` as a string table and columns of token attributes, without its `Vocab`."""

from __future__ import annotations

from typing import Any

import numpy as np
from spacy import attrs
from spacy.parts_of_speech import NAMES as POS_NAMES
from spacy.tokens import Doc

from treepack._libraries.spacy import private
from treepack._libraries.spacy._parts import State, attach, build_group, detach, group_contents
from treepack._libraries.spacy._vocab import given_vocab, to_hashes, to_strings, vocab_for
from treepack._libraries.spacy._word_vectors import vectors_of, vocab_with

# The token attributes that are stored. Their order is part of the format.
_STRINGS = (
    "ORTH",
    "NORM",
    "LEMMA",
    "POS",
    "TAG",
    "MORPH",
    "DEP",
    "ENT_TYPE",
    "ENT_KB_ID",
    "ENT_ID",
)
_NUMBERS = ("HEAD", "ENT_IOB", "SENT_START", "SPACY")

_COLUMNS = [attrs.IDS[name] for name in _STRINGS + _NUMBERS]
_ORTH, _POS, _DEP, _HEAD, _SENT_START, _SPACY = (
    _COLUMNS.index(attrs.IDS[name])
    for name in ("ORTH", "POS", "DEP", "HEAD", "SENT_START", "SPACY")
)
_PARTS_OF_SPEECH = frozenset(map(int, POS_NAMES))
_HOOKS = ("user_hooks", "user_span_hooks", "user_token_hooks")


def encode(doc: Any) -> State:
    _refuse_functions(doc)
    columns = doc.to_array(_COLUMNS)
    keys, codes = np.unique(columns[:, : len(_STRINGS)].ravel(), return_inverse=True)
    groups = {key: group_contents(group) for key, group in doc.spans.items()}
    state = {
        "lang": doc.vocab.lang,
        "strings": to_strings(doc.vocab.strings, keys.tolist()),
        "codes": codes.astype(np.min_scalar_type(len(keys))).reshape(len(doc), len(_STRINGS)),
        "numbers": columns[:, len(_STRINGS) :].astype(np.int32),
        "has_unknown_spaces": doc.has_unknown_spaces,
        "sentiment": doc.sentiment,
        "cats": doc.cats,
        "spans": groups and detach(groups, doc),
        "user_data": doc.user_data and detach(doc.user_data, doc),
        "tensor": doc.tensor,
        **private.vector_state(doc),
    }
    if doc.vocab.vectors.size:
        state["word_vectors"] = vectors_of(doc.vocab, np.unique(columns[:, _ORTH]).tolist())
    return state


def decode(state: State, context: Any) -> Any:
    vocab = vocab_for(state["lang"], context)
    columns = _columns(vocab, state)
    if "word_vectors" in state and given_vocab(context) is None:
        vocab = vocab_with(state["lang"], state["word_vectors"], set(columns[:, _ORTH].tolist()))
        to_hashes(vocab.strings, state["strings"])
    doc = _from_columns(vocab, columns)
    doc.has_unknown_spaces = state["has_unknown_spaces"]
    doc.sentiment = state["sentiment"]
    doc.cats = state["cats"]
    tensor = state["tensor"]
    # Retokenizing writes to the tensor, and thinc's kernels reject a read-only one.
    read_only = isinstance(tensor, np.ndarray) and not tensor.flags.writeable
    doc.tensor = tensor.copy("K") if read_only else tensor
    doc.vector, doc.vector_norm = state["vector"], state["vector_norm"]
    for key, contents in state["spans"].items():
        doc.spans[key] = build_group(doc, attach(contents, doc))
    doc.user_data = state["user_data"] and attach(state["user_data"], doc)
    return doc


def _refuse_functions(doc: Any) -> None:
    for name in _HOOKS:
        if hooks := getattr(doc, name):
            raise TypeError(
                f"cannot pack a Doc with {name} {list(hooks)}, which are functions: "
                f"clear doc.{name}, and set them again after unpacking"
            )
    if doc.noun_chunks_iterator is not doc.vocab.get_noun_chunks:
        raise TypeError(
            "cannot pack a Doc with its own noun_chunks_iterator, which is a function: "
            "set it on the vocab instead"
        )


def _columns(vocab: Any, state: State) -> Any:
    """Rebuild the array that `Doc.to_array` gave, with the checks that spaCy does not make."""
    codes, numbers = state["codes"], state["numbers"]
    for array, names, kind in (codes, _STRINGS, "u"), (numbers, _NUMBERS, "i"):
        shape = (len(codes), len(names))
        if type(array) is not np.ndarray or array.dtype.kind != kind or array.shape != shape:
            raise ValueError(f"the columns {names} of a Doc must be integers of shape {shape}")
    columns = np.empty((len(codes), len(_COLUMNS)), np.uint64)
    keys = np.array(to_hashes(vocab.strings, state["strings"]), np.uint64)
    columns[:, : len(_STRINGS)] = keys.take(codes)
    columns[:, len(_STRINGS) :] = numbers
    if not _PARTS_OF_SPEECH.issuperset(columns[:, _POS].tolist()):
        raise ValueError("a token's POS is not a universal part of speech")
    return columns


def _from_columns(vocab: Any, columns: Any) -> Any:
    doc = Doc(vocab, columns[:, _ORTH].tolist(), columns[:, _SPACY].tolist())
    if not len(doc):
        return doc
    if not columns[:, _DEP].any() and columns[:, _HEAD].any():
        # spaCy links tokens to their heads only if it sees dependency labels, so set a temporary
        # label. The next `from_array` overwrites it.
        labelled = columns[:, [_HEAD, _DEP]]
        labelled[:, 1] = vocab.strings.add("dep")
        doc.from_array([attrs.HEAD, attrs.DEP], labelled)
    doc.from_array(_COLUMNS, columns)
    # Linking the heads recomputed the sentence starts. Restore the stored ones, which can differ in
    # a partial parse.
    return doc.from_array([attrs.SENT_START], columns[:, _SENT_START])
