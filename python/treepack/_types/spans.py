"""Which items of a buffer its rows use. Rows may overlap, leave gaps or be in any order."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Integers = NDArray[np.int64]


class Used(NamedTuple):
    # From the first item that is used to the last.
    extent: slice
    # Which items of the extent are used, or None if all are.
    mask: Mask | None
    # Where each row starts once the other items are removed. Rows that overlapped still do.
    starts: Integers


def used_items(starts: Integers, lengths: Integers) -> Used:
    """Row `i` has the `lengths[i]` items from `starts[i]`. An empty row may start anywhere."""
    moved = np.zeros(len(starts), np.int64)
    rows = np.flatnonzero(lengths)
    if not len(rows):
        return Used(slice(0, 0), None, moved)
    rows = rows[np.argsort(starts[rows], kind="stable")]
    begins = starts[rows]
    ends = np.maximum.accumulate(begins + lengths[rows])
    previous_ends = np.concatenate([begins[:1], ends[:-1]])
    gaps = np.maximum(begins - previous_ends, 0)
    moved[rows] = begins - begins[0] - gaps.cumsum()
    # An empty row goes after those before it, so that starts which were in order stay so.
    moved = np.where(lengths > 0, moved, np.maximum.accumulate(moved + lengths))
    mask = None
    if gaps.any():
        runs = np.column_stack([gaps, ends - previous_ends - gaps]).ravel()
        mask = np.tile([False, True], len(rows)).repeat(runs)
    return Used(slice(int(begins[0]), int(ends[-1])), mask, moved)
