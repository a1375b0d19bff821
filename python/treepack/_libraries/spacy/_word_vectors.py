"""Sends the vectors of the words in a `Doc`, and collects them in a vocab at the receiver."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any

import numpy as np
from spacy.vectors import Vectors
from thinc.util import to_numpy

from treepack._libraries.spacy._vocab import new_vocab
from treepack._libraries.spacy.stored_vectors import WordVectors


def vectors_of(vocab: Any, words: list[int]) -> WordVectors:
    """The vector of each word that has one.

    The result is keyed by the word's own hash, even if the vocab's table uses another attribute.
    For floret vectors, it has the combined vector of the word's subwords.
    """
    keys = list(filter(vocab.has_vector, words))
    rows = [to_numpy(vocab.get_vector(key)) for key in keys]
    table = np.array(rows) if rows else np.empty((0, vocab.vectors_length), np.float32)
    return WordVectors(getattr(vocab.vectors, "name", None), np.array(keys, np.uint64), table)


def vocab_with(lang: str, vectors: Any, words: set[int]) -> Any:
    """A vocab that has `vectors`, and no vector for the rest of `words`.

    Docs from the same pipeline share one vocab, which `Doc.from_docs` requires. That vocab gains
    words, but a word's vector never changes: a Doc that conflicts with it starts a new vocab.
    """
    if type(vectors) is not WordVectors:
        raise TypeError(f"expected word vectors, not {type(vectors).__name__}")
    rows = dict(zip(vectors.keys.tolist(), vectors.rows.copy(), strict=True))
    if not words.issuperset(rows):
        raise ValueError("a Doc has the vector of a word that is not in it")
    # The pid is part of the cache key, because a forked child may inherit a lock that is held.
    partial = _partial_vocab(os.getpid(), lang, vectors.name, vectors.rows.shape[1])
    with partial.lock:
        if not partial.is_consistent_with(rows, words):
            partial.reset(vectors.rows.dtype)
        partial.add(rows, words)
        return partial.vocab


class _PartialVocab:
    """A vocab with those of a pipeline's word vectors that have been received so far."""

    def __init__(self, _pid: int, lang: str, name: str | None, width: int) -> None:
        self.lock = threading.Lock()
        self._lang, self._name, self._width = lang, name, width
        self.reset(np.dtype(np.float32))

    def reset(self, dtype: np.dtype[Any]) -> None:
        """Start a new, empty vocab. Docs that were already unpacked keep the old one."""
        self.vocab = new_vocab(self._lang)
        self.vocab.vectors = Vectors(data=np.zeros((0, self._width), dtype), name=self._name)
        # Add one unused row: with an empty table, spaCy would use `doc.tensor` as the vectors.
        self.vocab.vectors.resize((1, self._width))
        self._without_vector: set[int] = set()

    def is_consistent_with(self, rows: dict[int, Any], words: set[int]) -> bool:
        data, key_to_row = self.vocab.vectors.data, self.vocab.vectors.key2row
        if not self._without_vector.isdisjoint(rows):
            return False
        if any(map(key_to_row.__contains__, words - {*rows})):
            return False
        return all(
            row.dtype == data.dtype
            and (key not in key_to_row or data[key_to_row[key]].tobytes() == row.tobytes())
            for key, row in rows.items()
        )

    def add(self, rows: dict[int, Any], words: set[int]) -> None:
        vectors = self.vocab.vectors
        self._without_vector |= words - {*rows}
        missing = [key for key in rows if key not in vectors.key2row]
        if (needed := vectors.n_keys + len(missing)) > len(vectors.data):
            # Resizing in place would free the memory behind vectors that callers still hold.
            vectors.resize((2 * needed, self._width), inplace=False)
        for key in missing:
            vectors.add(key, vector=rows[key])


_partial_vocab = functools.lru_cache(maxsize=16)(_PartialVocab)
