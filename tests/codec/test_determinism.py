"""The same tree gives the same bytes, and they hold nothing but the tree."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest

from support.strategies import Box
from treepack import pack, pack_into, pack_parts

x87 = pytest.mark.skipif(np.finfo(np.longdouble).nmant != 63, reason="no padding in a long double")
GAPS = np.dtype({"names": ["a", "b"], "formats": ["u1", "u2"], "offsets": [1, 4], "itemsize": 9})
SCRIPT = """
import hashlib, numpy, treepack
words = [f"word{index * index % 97}" for index in range(1000)]
rows = [{word: index, "array": numpy.arange(index % 5)} for index, word in enumerate(words)]
print(hashlib.sha256(treepack.pack([words, rows, dict.fromkeys(words), rows[::7]])).hexdigest())
"""


def test_other_processes_write_the_same_bytes():
    digests = {
        subprocess.check_output(
            [sys.executable, "-c", SCRIPT], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "123"
    }
    assert len(digests) == 1


@pytest.mark.parametrize("count", [2, 20, 2000])
def test_the_identity_of_strings_does_not_matter(count):
    def build(word):
        return [[word() for _ in range(count)], [{word(): 1} for _ in range(count)]]

    assert pack(build(lambda: "a word")) == pack(build(lambda: " ".join(["a", "word"])))


def test_other_references_to_the_parts_do_not_matter():
    tree = [{"a": np.arange(index), "b": Box([index])} for index in range(50)]
    frame = pack(tree)
    held = [(row, row["a"], row["b"]) for row in tree]
    assert pack(tree) == frame == pack(copy.deepcopy(tree))
    del held


def test_the_strides_of_a_source_do_not_matter():
    rows = [np.arange(20)[::step] for step in (2, -1, 3)]
    assert pack(rows) == pack([row.copy() for row in rows])


def dirty(dtype, count):
    """Ones, with 0xAB in every byte that holds no value."""
    array = np.full(count * np.dtype(dtype).itemsize, 0xAB, np.uint8).view(dtype)
    set_ones(array)
    return array


def set_ones(array):
    if array.dtype.names:
        for name in array.dtype.names:
            set_ones(array[name])
    elif array.dtype.kind == "c":
        set_ones(array.real)
        set_ones(array.imag)
    else:
        array[...] = 1
        if array.dtype.char == "g":
            padding = slice(10, None) if array.dtype.isnative else slice(None, -10)
            array[..., None].view(np.uint8)[..., padding] = 0xAB


@pytest.mark.parametrize("count", [1, 5, 400_000])
@pytest.mark.parametrize(
    "dtype",
    [
        GAPS,
        np.dtype("u1,f8,u2", align=True),
        np.dtype([("inner", GAPS, (2, 2)), ("tail", "u1")]),
        *(pytest.param(np.dtype(code), marks=x87) for code in ["g", ">g", "G", ">G", "u1,g"]),
    ],
    ids=lambda dtype: str(dtype)[:30],
)
def test_padding_inside_items_is_zero(dtype, count):
    array = dirty(dtype, count)
    assert b"\xab\xab" in array.view(np.uint8).tobytes()
    for tree in array, array[::2], [array[:1], array], array[0]:
        assert b"\xab\xab" not in pack(tree)
        assert b"\xab\xab" not in b"".join(pack_parts(tree))
    assert b"\xab\xab" in array.view(np.uint8).tobytes()


def test_hidden_fields_are_not_written():
    table = np.array([(1, b"secret", 2)], "i4,S6,i4")
    assert b"secret" not in pack(table[["f0", "f2"]])


@pytest.mark.parametrize("options", [{}, {"checksum": True}, {"compress": "lz4"}], ids=str)
@pytest.mark.parametrize("size", [1, 63, 5000, 300_001, 9_000_001])
def test_every_byte_of_a_frame_is_written(size, options):
    noise = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    tree = {"a": noise, "b": [noise[:3], np.ones(1, "c16")], "c": noise[::2], "d": "é" * 3}
    expected = bytearray(len(pack(tree, **options)))
    pack_into(tree, expected, **options)
    used = bytearray(b"\xff" * len(expected))
    pack_into(tree, used, **options)
    assert used == expected
    for _ in range(3):
        # Leave dirty memory of the right size for the allocator to hand out again.
        litter = [b"\xff" * len(expected) for _ in range(2)]
        del litter
        assert pack(tree, **options) == expected
