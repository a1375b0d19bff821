"""Lets a kind store many buffers as one array of bytes, without joining them first."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from treepack._types.kind import PIECES, Kind


class Pieces:
    """Buffers that are copied end to end into the frame, and unpack as one `uint8` array."""

    def __init__(self, buffers: Iterable[Any]) -> None:
        self.arrays = [np.frombuffer(buffer, np.uint8) for buffer in buffers if len(buffer)]


def is_bytes(array: Any) -> bool:
    """Whether `array` is a flat `uint8` array, which is what `Pieces` unpacks as."""
    return type(array) is np.ndarray and array.dtype == np.uint8 and array.ndim == 1


KINDS: dict[type, Kind] = {Pieces: Kind(PIECES, "pieces", partial(map, attrgetter("arrays")))}
