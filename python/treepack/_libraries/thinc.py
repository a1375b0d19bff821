"""thinc's `Ragged` and `Padded`."""

from __future__ import annotations

from typing import Any

import numpy as np
from thinc.types import Padded, Ragged

from treepack._types.kind import Kind, adapter_kind

_PADDED_FIELDS = ("data", "size_at_t", "lengths", "indices")


def _writable(array: Any) -> Any:
    """Copy a read-only array, which thinc's kernels would reject."""
    return array.copy("K") if isinstance(array, np.ndarray) and not array.flags.writeable else array


def _encode_ragged(ragged: Any) -> dict[str, Any]:
    return {"data": ragged.data, "lengths": ragged.lengths, "data_shape": ragged.data_shape}


def _decode_ragged(state: dict[str, Any]) -> Any:
    data = _writable(state["data"])
    ragged = Ragged(data, _writable(state["lengths"]))
    # The constructor derives these two from unflattened data, but the stored data is already flat.
    ragged.data, ragged.data_shape = data, state["data_shape"]
    return ragged


def _encode_padded(padded: Any) -> dict[str, Any]:
    return {name: getattr(padded, name) for name in _PADDED_FIELDS}


def _decode_padded(state: dict[str, Any]) -> Any:
    return Padded(*(_writable(state[name]) for name in _PADDED_FIELDS))


KINDS: dict[type, Kind] = {
    Ragged: adapter_kind("thinc.Ragged", _encode_ragged, _decode_ragged),
    Padded: adapter_kind("thinc.Padded", _encode_padded, _decode_padded),
}
