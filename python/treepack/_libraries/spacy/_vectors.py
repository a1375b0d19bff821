"""A `Vectors` table, whose data stays a leaf: a view of the frame, or on the GPU."""

from __future__ import annotations

from typing import Any

from spacy import attrs
from spacy.strings import StringStore
from spacy.vectors import Vectors

_SETTINGS = ("name", "mode", "minn", "maxn", "hash_count", "hash_seed", "bow", "eow")
_ATTR_NAMES = {int(number): name for name, number in attrs.IDS.items()}
# Rows of no width take no room in a frame, but listing the free ones takes time.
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
    if not state["is_full"]:
        vectors._sync_unset()
    return vectors


def _check_table(data: Any, is_full: bool) -> None:
    if not is_full and 0 in data.shape and data.shape[0] > _MAX_EMPTY_ROWS:
        raise ValueError(f"Vectors of shape {data.shape} have too many rows of no width")
