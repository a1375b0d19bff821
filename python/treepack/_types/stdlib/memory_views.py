"""`memoryview`. A flat view of bytes is stored as `bytes`, and any other view as an array."""

from __future__ import annotations

from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from treepack._types.kind import REPLACE, Kind, damaged, value_kind
from treepack.errors import PackError

_NAME = "memoryview"


class _TypedView:
    """Takes the place of a view that is not flat bytes, so that it can have another kind."""

    def __init__(self, view: memoryview) -> None:
        try:
            self.items = np.asarray(view)
            is_exact = _is_numeric(self.items) and _format(self.items.dtype) == view.format
        except (ValueError, NotImplementedError):
            is_exact = False
        if not is_exact:
            raise PackError(
                f"a memoryview of format {view.format!r} would not come back as one: "
                "pack numpy.asarray(view), or view.tobytes()"
            )


def _is_numeric(items: Any) -> bool:
    return type(items) is np.ndarray and items.dtype.kind in "biufc"


def _format(dtype: np.dtype[Any]) -> str:
    return np.empty(1, dtype).data.format


def _replace(view: memoryview) -> Any:
    # ctypes prefixes even the format of single bytes with a byte order.
    is_bytes = view.ndim == 1 and view.format.lstrip("@=<>!") == "B"
    return view.tobytes() if is_bytes else _TypedView(view)


def _decode(items: Any) -> memoryview:
    if not _is_numeric(items):
        raise damaged(_NAME)
    return memoryview(items)


KINDS: dict[type, Kind] = {
    memoryview: Kind(REPLACE, _NAME, partial(map, _replace)),
    _TypedView: value_kind(_NAME, attrgetter("items"), _decode, feature="library values"),
}
