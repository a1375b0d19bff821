"""The stored form of the vectors of the words in a spaCy `Doc`. It is part of the Doc's state."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treepack._types.kind import Kind, checked_tuple, damaged, value_kind

_NAME = "word vectors"


class WordVectors:
    """`rows[i]` is the vector of the word with hash `keys[i]`. `name` names the source table."""

    def __init__(self, name: str | None, keys: NDArray[np.uint64], rows: NDArray[Any]) -> None:
        self.name, self.keys, self.rows = name, keys, rows


def _cost(state: Any) -> int:
    name, keys, rows = checked_tuple(state, _NAME, None, np.ndarray, np.ndarray)
    if type(name) not in (str, type(None)) or keys.dtype != np.uint64 or keys.ndim != 1:
        raise damaged(_NAME)
    if rows.dtype.kind not in "fiu" or rows.ndim != 2 or len(rows) != len(keys):
        raise damaged(_NAME)
    # The receiver copies the rows to a table that has at least one row, and grows by doubling.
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
