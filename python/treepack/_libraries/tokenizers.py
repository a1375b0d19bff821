"""Converts a `tokenizers.Encoding` to and from JSON. All our use of its internals is here.

An `Encoding` has no setters, and no constructor that takes its data, so only its pickle hooks can
rebuild one. Before tokenizers 1.0 their state is JSON, which is what a frame stores. From 1.0 it is
three lists, which we convert to the same JSON. Any other state is refused.
"""

from __future__ import annotations

import json
import re
from typing import Any

import tokenizers

from treepack.errors import PackError, UnpackError

# All that an `Encoding` holds from tokenizers 1.0, which dropped the alignment with the text.
_FIELDS = ("ids", "type_ids", "attention_mask")
# tokenizers writes the ranges of a text pair in random order, so we sort them to keep frames
# deterministic. The pattern cannot match inside a token, where quotes are escaped.
_SWAPPED_RANGES = re.compile(rb'(?<="sequence_ranges":\{)("1":\{[^}]*\}),("0":\{[^}]*\})')


def to_json(encoding: Any) -> bytes:
    if hasattr(encoding, "__setstate__"):
        state = encoding.__getstate__()
        if type(state) is bytes and state.startswith(b"{"):
            return _SWAPPED_RANGES.sub(rb"\2,\1", state)
    elif hasattr(encoding, "_unpickle") and len(lists := encoding.__reduce__()[1]) == len(_FIELDS):
        fields = dict(zip(_FIELDS, lists, strict=True)) | _empty_alignment(len(encoding))
        return json.dumps(fields, separators=(",", ":")).encode()
    raise PackError(_unsupported("pack dict(batch), which leaves the encodings behind"))


def from_json(stored: bytes) -> Any:
    cls = tokenizers.Encoding
    if hasattr(cls, "__setstate__"):
        encoding = cls()
        encoding.__setstate__(stored)
        return encoding
    if hasattr(cls, "_unpickle"):
        fields = json.loads(stored)
        return cls._unpickle(*(fields[name] for name in _FIELDS))
    raise UnpackError(_unsupported("upgrade treepack"))


def _empty_alignment(length: int) -> dict[str, Any]:
    """The other fields that tokenizers before 1.0 requires in the JSON."""
    return {
        "tokens": [""] * length,
        "words": [None] * length,
        "offsets": [[0, 0]] * length,
        "special_tokens_mask": [0] * length,
        "overflowing": [],
        "sequence_ranges": {},
    }


def _unsupported(advice: str) -> str:
    return f"the Encoding of tokenizers {tokenizers.__version__} is not supported: {advice}"
