"""The vectors of a `Doc`'s own words, and the vocabs that gather them in the receiver."""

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
    """By each word's own hash, whatever the table is keyed by, and already summed for floret."""
    keys = list(filter(vocab.has_vector, words))
    rows = [to_numpy(vocab.get_vector(key)) for key in keys]
    table = np.array(rows) if rows else np.empty((0, vocab.vectors_length), np.float32)
    return WordVectors(getattr(vocab.vectors, "name", None), np.array(keys, np.uint64), table)


def vocab_with(lang: str, vectors: Any, words: set[int]) -> Any:
    """A vocab in which, of `words`, exactly these have vectors.

    The Docs of one pipeline get one vocab, as `Doc.from_docs` needs. It gains words, and never
    changes what it has said of one.
    """
    if type(vectors) is not WordVectors:
        raise TypeError(f"expected word vectors, not {type(vectors).__name__}")
    rows = dict(zip(vectors.keys.tolist(), vectors.rows.copy(), strict=True))
    if not words.issuperset(rows):
        raise ValueError("a Doc has the vector of a word that is not in it")
    # A forked child does not use its parent's, whose lock may be held.
    table = _table(os.getpid(), lang, vectors.name, vectors.rows.shape[1])
    with table.lock:
        if not table.agrees(rows, words):
            table.start(vectors.rows.dtype)
        table.add(rows, words)
        return table.vocab


class _Table:
    """A vocab that has a part of some pipeline's vectors."""

    def __init__(self, _process: int, lang: str, name: str | None, width: int) -> None:
        self.lock = threading.Lock()
        self._lang, self._name, self._width = lang, name, width
        self.start(np.dtype(np.float32))

    def start(self, dtype: np.dtype[Any]) -> None:
        """Leaves the old vocab to the Docs that are on it."""
        self.vocab = new_vocab(self._lang)
        # With no row at all, spaCy would take `doc.tensor` for the vectors.
        self.vocab.vectors = Vectors(data=np.zeros((1, self._width), dtype), name=self._name)
        self.vocab.vectors._sync_unset()
        self._without_vector: set[int] = set()

    def agrees(self, rows: dict[int, Any], words: set[int]) -> bool:
        data, places = self.vocab.vectors.data, self.vocab.vectors.key2row
        if not self._without_vector.isdisjoint(rows) or any(
            map(places.__contains__, words - {*rows})
        ):
            return False
        return all(
            row.dtype == data.dtype
            and (key not in places or data[places[key]].tobytes() == row.tobytes())
            for key, row in rows.items()
        )

    def add(self, rows: dict[int, Any], words: set[int]) -> None:
        vectors = self.vocab.vectors
        self._without_vector |= words - {*rows}
        missing = [key for key in rows if key not in vectors.key2row]
        if (needed := vectors.n_keys + len(missing)) > len(vectors.data):
            # `Vectors.resize` would free the memory under the vectors that were handed out.
            grown = np.zeros((2 * needed, self._width), vectors.data.dtype)
            grown[: len(vectors.data)] = vectors.data
            vectors.data = grown
            vectors._sync_unset()
        for key in missing:
            vectors.add(key, vector=rows[key])


_table = functools.lru_cache(maxsize=16)(_Table)
