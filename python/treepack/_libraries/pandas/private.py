"""Every use of pandas' private attributes.

Each function also has a slower path of public calls, which is taken under a version of pandas that
we have not tested. The figures are CPU time under pandas 3.1, for the private path and the public.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

# Some columns of a frame: their positions, and their values. The values are a NumPy array with one
# row for each column, or the extension array of a single column.
Block = tuple[NDArray[Any], Any]

_VERSION = ".".join(pd.__version__.split(".")[:2])
IS_TESTED_VERSION = _VERSION in ("2.2", "2.3", "3.0", "3.1")

if IS_TESTED_VERSION:
    # A block that is never freed. See `_copy_before_writing`.
    [_PERMANENT_BLOCK] = pd.Series([0])._mgr.blocks


def blocks_of(frame: Any) -> Iterator[Block]:
    """The columns of `frame`, grouped by dtype so that a wide frame does not come back fragmented.

    Reading pandas' own blocks takes 9 µs against 720 µs for a frame of three columns.
    """
    if not IS_TESTED_VERSION:
        yield from _columns_by_dtype(frame)
        return
    for block in frame._mgr.blocks:
        values, positions = block.values, block.mgr_locs.as_array.astype(np.int64)
        if isinstance(values.dtype, np.dtype):
            yield positions, np.asarray(values).view()
        else:
            for index, column in enumerate(values if values.ndim == 2 else [values]):
                yield positions[index : index + 1], column


def _columns_by_dtype(frame: Any) -> Iterator[Block]:
    groups: dict[np.dtype[Any], list[int]] = {}
    for position, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, np.dtype):
            groups.setdefault(dtype, []).append(position)
        else:
            yield np.array([position], np.int64), frame.iloc[:, position].array
    for positions in groups.values():
        yield np.array(positions, np.int64), frame.iloc[:, positions].to_numpy().T


def build_frame(blocks: list[Block], index: Any, columns: Any) -> Any:
    """A frame that can be assigned to, even if its values are read-only. Nothing is validated."""
    pairs = [(_copy_if_untested(values), positions) for positions, values in blocks]
    if not _VERSION.startswith("2."):
        from pandas.api.internals import create_dataframe_from_blocks

        return _copy_before_writing(create_dataframe_from_blocks(pairs, index, columns))
    # pandas 2 has no public call that builds a frame from blocks.
    from pandas.core.internals import BlockManager, api

    axes = [columns, index]
    manager = BlockManager([api.make_block(*pair, ndim=2) for pair in pairs], axes)
    return _copy_before_writing(pd.DataFrame._from_mgr(manager, axes))


def build_series(values: Any, index: Any, name: Any) -> Any:
    """A series that can be assigned to, even if `values` is read-only."""
    return _copy_before_writing(
        pd.Series(_copy_if_untested(values), index, values.dtype, name, copy=False)
    )


def _copy_if_untested(values: Any) -> Any:
    """The public substitute for `_copy_before_writing`: copy now whatever may be read-only."""
    is_writable = isinstance(values, np.ndarray) and values.flags.writeable
    return values if IS_TESTED_VERSION or is_writable else values.copy()


def _copy_before_writing(frame: Any) -> Any:
    """Make pandas copy a read-only column when it is first assigned to, instead of failing.

    pandas' copy-on-write copies values that two live blocks refer to, so this adds a second
    reference. Unpacking 80 MB of columns then takes 0.3 ms, against 15 ms with a copy up front.
    """
    for block in frame._mgr.blocks if IS_TESTED_VERSION else ():
        values = getattr(block.values, "_left", block.values)
        values = getattr(values, "_ndarray", values)
        if isinstance(values, np.ndarray) and not values.flags.writeable:
            block.refs.add_reference(_PERMANENT_BLOCK)
    return frame


def values_and_mask(array: Any) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """The two parts of a nullable array. For a million values, 6 µs against 2.9 ms to copy them."""
    if IS_TESTED_VERSION:
        return array._data.view(), array._mask.view()
    return array.to_numpy(array.dtype.numpy_dtype, na_value=0).view(), array.isna().view()


def set_frequency(index: Any, offset: Any) -> None:
    """Set `index.freq`.

    The public setter generates the whole range again to check it: 0.2 ms against 8.7 ms to build an
    index of a million times.
    """
    if not IS_TESTED_VERSION:
        index.freq = offset
    elif hasattr(type(index), "_freq"):
        index._freq = offset
    else:
        # Before pandas 3.1, the index's array holds the frequency.
        index._data._freq = offset
