"""The vectors of a spaCy `Doc`'s own words, which are a part of its state."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treepack._types.kind import Kind, damaged, parts, value_kind

_NAME = "word vectors"


class WordVectors:
    """A row for each key, which is the hash of a word. `name` is that of the whole table."""

    def __init__(self, name: str | None, keys: NDArray[np.uint64], rows: NDArray[Any]) -> None:
        self.name, self.keys, self.rows = name, keys, rows


def _cost(state: Any) -> int:
    name, keys, rows = parts(state, _NAME, None, np.ndarray, np.ndarray)
    if type(name) not in (str, type(None)) or keys.dtype != np.uint64 or keys.ndim != 1:
        raise damaged(_NAME)
    if rows.dtype.kind not in "fiu" or rows.ndim != 2 or len(rows) != len(keys):
        raise damaged(_NAME)
    # They are copied to a table that has spare rows, and never has none.
    return int(2 * (len(rows) + 1) * rows.shape[1] * rows.itemsize)


KINDS: dict[type, Kind] = {
    WordVectors: value_kind(
        _NAME,
        attrgetter("name", "keys", "rows"),
        lambda state: WordVectors(*state),
        feature="library values",
        cost=_cost,
    )
}
