"""Finds which items of a buffer are used by the rows that point into it.

A slice of a list array or of a nested tensor keeps its parent's whole buffer, and only the used
items should be packed. Rows may overlap, leave gaps, or be in any order.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Integers = NDArray[np.int64]


class Used(NamedTuple):
    # The range from the first used item to the last.
    extent: slice
    # Which items of the extent are used, or None if all are.
    mask: Mask | None
    # Where each row starts once the unused items are removed. Overlapping rows still overlap.
    starts: Integers


def used_items(starts: Integers, lengths: Integers) -> Used:
    """Row `i` has the `lengths[i]` items from `starts[i]`. An empty row may start anywhere."""
    new_starts = np.zeros(len(starts), np.int64)
    rows = np.flatnonzero(lengths)
    if not len(rows):
        return Used(slice(0, 0), None, new_starts)
    rows = rows[np.argsort(starts[rows], kind="stable")]
    begins = starts[rows]
    # With the rows sorted by start, this is how far all the rows so far reach.
    ends = np.maximum.accumulate(begins + lengths[rows])
    previous_ends = np.concatenate([begins[:1], ends[:-1]])
    gaps = np.maximum(begins - previous_ends, 0)
    new_starts[rows] = begins - begins[0] - gaps.cumsum()
    # Start an empty row where the earlier rows end, so that sorted starts stay sorted.
    new_starts = np.where(lengths > 0, new_starts, np.maximum.accumulate(new_starts + lengths))
    mask = None
    if gaps.any():
        # The lengths of the unused and the used stretches, in turn.
        runs = np.column_stack([gaps, ends - previous_ends - gaps]).ravel()
        mask = np.tile([False, True], len(rows)).repeat(runs)
    return Used(slice(int(begins[0]), int(ends[-1])), mask, new_starts)
