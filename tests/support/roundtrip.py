"""The two outcomes that the value rule allows: an exact round trip, or a refusal."""

import numpy as np
import pytest

from support.compare import assert_same
from treepack import PackError, pack, unpack


def round_trip(tree, **options):
    """Pack and unpack `tree`, check that it is the same, and return what came back."""
    result = unpack(pack(tree), **options)
    assert_same(result, tree)
    return result


def round_trip_everywhere(value):
    """A value takes a different form alone, in a column, in a record and among strangers."""
    round_trip(value)
    round_trip([value] * 3)
    round_trip([{"key": value, "other": index} for index in range(3)])
    round_trip([None, value, "text", (value, 1), [value]])


def refusal(tree, match=None):
    """The `PackError` that `tree` must raise."""
    with pytest.raises(PackError, match=match) as caught:
        pack(tree)
    return caught.value


def feature_bits(frame):
    """The features that a frame's header requires, whether the header is short or long."""
    return int.from_bytes(frame[6:8] if frame[4] == 2 else frame[40:44], "little")


def address(buffer):
    if not isinstance(buffer, np.ndarray):
        buffer = np.frombuffer(buffer, np.uint8)
    return buffer.__array_interface__["data"][0]


def is_view_of(array, buffer):
    return np.shares_memory(array, np.frombuffer(buffer, np.uint8))


def placed(frame, offset=0):
    """A writable copy of `frame` that starts `offset` bytes past a multiple of 64."""
    block = np.zeros(len(frame) + 128, np.uint8)
    start = -address(block) % 64 + offset
    buffer = memoryview(block)[start : start + len(frame)]
    buffer[:] = frame
    return buffer
