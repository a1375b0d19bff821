"""A random order of any length, computed a piece at a time."""

from __future__ import annotations

import hashlib

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 8
# Fewer bits give a visibly uneven choice among the orders of a few items.
_MIN_HALF_BITS = 3
_MULTIPLIERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)


def shuffled(positions: NDArray[np.int64], size: int, *key: int | str) -> NDArray[np.int64]:
    """The items at `positions` of a random order of `range(size)`, which depends only on `key`.

    It uses no generator of NumPy's or torch's, so a saved position means the same in any version.
    """
    keys = np.frombuffer(hashlib.shake_128(repr(key).encode()).digest(8 * _ROUNDS), "<u8")
    half_bits = max(_MIN_HALF_BITS, -(-(size - 1).bit_length() // 2))
    items = _permute(positions.astype(np.uint64), half_bits, keys)
    # Cycle walking: the permutation is of a larger range, so apply it again until the item fits.
    outside = np.flatnonzero(items >= size)
    while outside.size:
        items[outside] = moved = _permute(items[outside], half_bits, keys)
        outside = outside[moved >= size]
    return items.astype(np.int64)


def _permute(
    items: NDArray[np.uint64], half_bits: int, keys: NDArray[np.uint64]
) -> NDArray[np.uint64]:
    """A Feistel network: a permutation of the numbers of twice `half_bits` bits."""
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    high, low = items >> shift, items & mask
    for key in keys:
        mixed = (low ^ key) * _MULTIPLIERS[0]
        mixed = (mixed ^ mixed >> np.uint64(32)) * _MULTIPLIERS[1]
        high, low = low, (high + (mixed >> np.uint64(64 - half_bits))) & mask
    permuted: NDArray[np.uint64] = high << shift | low
    return permuted
