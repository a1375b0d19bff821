"""The indices of a selection from a dataset."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A range takes no memory, however long it is.
Indices = range | NDArray[np.int64]


def iter_indices(indices: Any) -> Iterable[Any]:
    """Iterate over them. `tolist` is far faster than iterating over an array or tensor."""
    numbers: Iterable[Any] = indices.tolist() if hasattr(indices, "tolist") else indices
    return iter(numbers)


def select(rows: Indices, indices: Any) -> Indices:
    """The items of `rows` at `indices`. Negative ones count from the end."""
    count = len(rows)
    if isinstance(indices, range) and indices.step > 0 and indices.start >= 0:
        for index in indices[-1:]:
            check(index, count)
        return rows[indices.start : max(indices.stop, 0) : indices.step]
    if isinstance(indices, np.ndarray) and indices.ndim == 1 and indices.dtype.kind in "iu":
        for index in (indices.min(), indices.max()) if len(indices) else ():
            check(index, count)
        positions = indices.astype(np.int64)
        positions[positions < 0] += count
    else:
        positions = np.fromiter(
            (_position(each, count) for each in iter_indices(indices)), np.int64
        )
    return rows.start + rows.step * positions if isinstance(rows, range) else rows[positions]


def check(index: Any, count: int) -> int:
    """`index` as a member of `range(count)`, or an `IndexError`."""
    number = operator.index(index)
    if not -count <= number < count:
        raise IndexError(f"index {number} is out of range for a dataset of {count} samples")
    return number % count


def _position(index: Any, count: int) -> int:
    if isinstance(index.tolist() if hasattr(index, "tolist") else index, bool):
        raise TypeError("indices are integers, not a mask; numpy.flatnonzero gives those of one")
    return check(index, count)


def count_by_shard(rows: Indices, shard_sizes: list[int]) -> list[int]:
    """How many of `rows` lie in each shard. If they are not in order, they count as one shard."""
    is_sorted = rows.step > 0 if isinstance(rows, range) else (rows[1:] >= rows[:-1]).all()
    if not is_sorted:
        return [len(rows)]
    ends = [bisect.bisect_left(rows, end) for end in itertools.accumulate(shard_sizes)]
    return [end - start for start, end in itertools.pairwise([0, *ends])]
