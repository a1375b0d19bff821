"""A `Vectors` table. Its data is an ordinary array, so it can be a view or be on a GPU."""

from __future__ import annotations

from typing import Any

import numpy as np
from spacy import attrs
from spacy.strings import StringStore
from spacy.vectors import Vectors

_SETTINGS = ("name", "mode", "minn", "maxn", "hash_count", "hash_seed", "bow", "eow")
_ATTR_NAMES = {int(number): name for name, number in attrs.IDS.items()}
# A frame can claim any number of zero-width rows for free, and spaCy lists every unused row.
_MAX_EMPTY_ROWS = 1 << 22


def encode(vectors: Any) -> dict[str, Any]:
    _check_table(vectors.data, vectors.is_full)
    return {
        "data": vectors.data,
        "key2row": vectors.key2row,
        "strings": list(vectors.strings),
        "is_full": vectors.is_full,
        "attr": _ATTR_NAMES[vectors.attr],
        **{name: getattr(vectors, name) for name in _SETTINGS},
    }


def decode(state: dict[str, Any]) -> Any:
    _check_table(state["data"], state["is_full"])
    if type(state["strings"]) is not list or type(state["key2row"]) is not dict:
        raise TypeError("Vectors need a list of strings and a dict of rows")
    vectors = Vectors(
        strings=StringStore(state["strings"]),
        data=state["data"],
        attr=int(attrs.IDS[state["attr"]]),
        **{name: state[name] for name in _SETTINGS},
    )
    vectors.key2row = state["key2row"]
    if not state["is_full"] and vectors.mode == "default":
        # `resize` recomputes which rows are unused. Run it on an empty table, to copy no data.
        vectors.data = np.empty((0, 0))
        vectors.resize((len(state["data"]), 0))
        vectors.data = state["data"]
    return vectors


def _check_table(data: Any, is_full: bool) -> None:
    if not is_full and 0 in data.shape and data.shape[0] > _MAX_EMPTY_ROWS:
        raise ValueError(f"Vectors of shape {data.shape} have too many rows of no width")
