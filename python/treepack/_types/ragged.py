"""The kind of `Ragged`: a container whose content is its values, with its offsets as the extra."""

from __future__ import annotations

from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from treepack._types.kind import (
    Kind,
    ReadOptions,
    container_kind,
    damaged,
)
from treepack.errors import PackError
from treepack.ragged import Ragged

# With at least this many offsets, a lazy read checks each only when its row is taken. With fewer,
# it checks them all up front.
_MIN_LAZY_OFFSETS = 1024


def _values(ragged: Ragged) -> Any:
    values, offsets = ragged.values, ragged.offsets
    if len(values) != offsets[-1]:
        raise PackError("the Ragged's values were resized after it was made")
    return values


def _cost(values: Any, offsets: Any) -> int:
    return offsets.nbytes if type(offsets) is np.ndarray else 0


def _decode_ragged(values: Any, offsets: Any) -> Ragged:
    if type(offsets) is not np.ndarray or offsets.dtype.kind != "i" or offsets.itemsize != 8:
        raise damaged("Ragged")
    ragged = Ragged(values, offsets)
    # The constructor slices off values that no row uses, and a writer never stores those.
    if ragged.values is not values:
        raise damaged("Ragged")
    return ragged


def _decode_ragged_lazily(values: Any, offsets: Any) -> Ragged:
    """Check only the first and last offsets, so that taking one row does not read them all."""
    if type(offsets) is not np.ndarray or offsets.ndim != 1 or len(offsets) < _MIN_LAZY_OFFSETS:
        return _decode_ragged(values, offsets)
    return _decode_ragged(values, offsets[[0, -1]])._with_unchecked_offsets(offsets)


_KIND = container_kind(
    "Ragged", _values, _decode_ragged, extra=attrgetter("offsets"), shared=True, cost=_cost
)
_LAZY_KIND = _KIND._replace(join=partial(map, _decode_ragged_lazily))
KINDS: dict[type, Kind] = {Ragged: _KIND}


def kind_for_read(kind: Kind, options: ReadOptions) -> Kind:
    return _LAZY_KIND if options.is_lazy else kind
