"""For the states of other kinds: buffers that come back as one array of bytes."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from treepack._types.kind import PIECES, Kind


class Pieces:
    """Each is copied straight to the frame, with no joined copy on the way."""

    def __init__(self, buffers: Iterable[Any]) -> None:
        self.arrays = [np.frombuffer(buffer, np.uint8) for buffer in buffers if len(buffer)]


def is_bytes(array: Any) -> bool:
    """Whether `array`, from a frame, is such as `Pieces` gives."""
    return type(array) is np.ndarray and array.dtype == np.uint8 and array.ndim == 1


KINDS: dict[type, Kind] = {Pieces: Kind(PIECES, "pieces", partial(map, attrgetter("arrays")))}
