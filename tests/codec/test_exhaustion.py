"""A size beyond the memory, or beyond an index, gets an exception and never an abort or a panic."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from format.craft import Craft, steps
from support.memory import FREE_THREADED, linux_only
from treepack import PackError, UnpackError, pack, pack_parts, view

CAPPED = """
from format.caps import cap_memory
from treepack import pack, unpack
given = {given}
cap_memory(30_000_000)
try:
    {call}(given)
except MemoryError:
    print("refused")
"""


@linux_only
@pytest.mark.parametrize(
    ("call", "given"),
    [
        ("pack", "[[0] * 100_000] * 150"),
        ("pack", "[[None] * 100_000] * 150"),
        ("unpack", "pack('\\U0001f642' + 'a' * 10_000_000)"),
        ("unpack", "pack('\\u540d' * 40_000_000)"),
    ],
    ids=["repeated numbers", "repeated objects", "decoded text", "wide text"],
)
def test_more_than_the_memory_holds(call, given):
    if call == "unpack" and FREE_THREADED:
        pytest.skip("this Python keeps the address space of freed strings, which hides the cap")
    child = subprocess.run(
        [sys.executable, "-c", CAPPED.format(call=call, given=given)],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        check=False,
    )
    assert child.stdout == "refused\n", child.stderr


@pytest.mark.parametrize("function", [pack, pack_parts])
def test_compressing_a_vast_broadcast_array(function):
    with pytest.raises(MemoryError, match="cannot be compressed"):
        function(np.broadcast_to(np.uint8(0), 2**50), compress="lz4")


def test_a_dtype_whose_shared_parts_stand_for_millions_of_fields():
    dtype = np.dtype("u1")
    for _ in range(22):
        dtype = np.dtype({"names": ["a", "b"], "formats": [dtype, dtype], "offsets": [0, 0]})
    with pytest.raises(PackError, match=r"more than \d+ fields"):
        pack(np.zeros(1, dtype))


@pytest.mark.parametrize(("rows", "dtype", "count"), [(2**59, "f8", 8), (2**62, "u1", 3)])
def test_more_empty_rows_than_one_array_can_have(rows, dtype, count):
    arrays = view(pack([np.empty((rows, 0), dtype) for _ in range(count)]))
    assert arrays[count - 1].shape == (rows, 0)
    with pytest.raises(UnpackError, match="too many for one array"):
        arrays.to_ragged()


def test_a_column_of_empty_maps_does_not_read_their_keys():
    craft = Craft()
    records = craft.column("record", 1, 1, craft.text("a"), craft.ints(1))
    empty_map = craft.column("map", 1, records, craft.ints(0), steps(0))
    with pytest.raises(KeyError, match="key"):
        view(craft.frame(craft.list(empty_map, 1))).column("key")
