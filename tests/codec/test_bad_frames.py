"""A damaged, truncated, foreign or too-new frame raises `UnpackError` saying which."""

import collections
import contextlib
import datetime
import pickle
import struct
import zlib

import numpy as np
import pytest

from support.strategies import Box
from treepack import TreepackError, UnpackError, pack, unpack, view

TIED = np.arange(3)
TREE = {
    "rows": [{"id": index, "tokens": np.arange(index), "tag": "ab"[index % 2]} for index in (1, 2)],
    "mixed": [None, 1.5, 2**70, b"a", (1, "é"), {1}, TIED, TIED, np.zeros(1, "i2,f4")],
    "custom": [Box(1), datetime.date.min, collections.deque([1]), np.ma.array([1], mask=[1])],
}
# A large buffer rules out the short header.
LONG_HEADER_TREE = [TREE, np.zeros(4096, "u1")]
OPTIONS = [{}, {"checksum": True}, {"compress": "lz4"}, {"compress": "zstd"}]
opens = pytest.mark.parametrize("open_frame", [unpack, view])


def with_header_field(frame, offset, code, value):
    """`frame` with one field changed, and a header CRC that agrees with it."""
    changed = bytearray(frame)
    struct.pack_into(code, changed, offset, value)
    struct.pack_into("<I", changed, 44, zlib.crc32(changed[:44]))
    return changed


def header_size(frame):
    return 16 if frame[4] == 2 else 48


def flipped(frame, position, bits):
    changed = bytearray(frame)
    changed[position] ^= bits
    return changed


@opens
@pytest.mark.parametrize("data", [b"{}", bytes(64), pickle.dumps(list(range(99))), b"\x89PNG" * 20])
def test_foreign(open_frame, data):
    with pytest.raises(UnpackError, match="not a treepack frame"):
        open_frame(data)


@opens
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_truncated_anywhere(open_frame, options):
    frame = pack(TREE, **options)
    for size in range(len(frame)):
        with pytest.raises(UnpackError, match="truncated"):
            open_frame(frame[:size])


@opens
def test_a_newer_version(open_frame):
    with pytest.raises(UnpackError, match=r"too new.*version 3.*upgrade"):
        open_frame(with_header_field(pack(LONG_HEADER_TREE), 4, "<I", 3))


@opens
def test_a_newer_feature_is_named(open_frame):
    frame = with_header_field(pack(LONG_HEADER_TREE), 40, "<I", 1 << 20)
    frame[48:55] = b"\x06sparse"
    with pytest.raises(UnpackError, match=r"too new.*sparse.*upgrade"):
        open_frame(frame)


@opens
@pytest.mark.parametrize("tree", [TREE, LONG_HEADER_TREE], ids=["short", "long"])
def test_any_flipped_bit_of_the_header_is_damage(open_frame, tree):
    frame = pack(tree)
    for position in range(4, header_size(frame)):
        for bit in range(8):
            with pytest.raises(UnpackError, match="damaged"):
                open_frame(flipped(frame, position, 1 << bit))


@pytest.mark.parametrize("offset", [8, 16, 24, 32])
@pytest.mark.parametrize("value", [1, 2**32, 2**63, 2**64 - 64, 2**64 - 1])
def test_a_header_that_lies_about_sizes(offset, value):
    with pytest.raises(UnpackError, match="damaged|truncated"):
        unpack(with_header_field(pack(LONG_HEADER_TREE), offset, "<Q", value))


@pytest.mark.parametrize("offset", [8, 10, 12])
@pytest.mark.parametrize("value", [1, 2**15, 2**16 - 16, 2**16 - 1])
def test_a_short_header_that_lies_about_sizes(offset, value):
    frame = bytearray(pack(TREE))
    assert header_size(frame) == 16
    fields = np.frombuffer(frame, "<u2", 8)
    # The last field is a check on the others, and must still agree with them.
    fields[7] ^= fields[offset // 2] ^ np.uint16(value)
    fields[offset // 2] = value
    with pytest.raises(UnpackError, match="damaged|truncated"):
        unpack(frame)


@pytest.mark.parametrize("compress", [None, "lz4", "zstd"])
def test_a_checksum_catches_any_changed_byte(compress):
    frame = pack(TREE, checksum=True, compress=compress)
    for position in range(48, len(frame)):
        with pytest.raises(UnpackError, match="damaged"):
            unpack(flipped(frame, position, 0x10))


@pytest.mark.parametrize("compress", [None, "lz4", "zstd"])
def test_without_a_checksum_a_changed_byte_gives_a_tree_or_an_unpack_error(compress):
    frame, refused = pack(TREE, compress=compress), 0
    for position in range(header_size(frame), len(frame)):
        for bits in 0x01, 0x08, 0x80, 0xFF:
            damaged = flipped(frame, position, bits)
            with contextlib.suppress(UnpackError):
                view(damaged)
            try:
                unpack(damaged)
            except UnpackError:
                refused += 1
    assert refused > 100


def test_the_error_is_a_value_error_with_the_path():
    frame = pack({"batch": [{"text": "fine"}, {"text": "BROKEN"}]}).replace(b"BROKEN", b"\xff" * 6)
    with pytest.raises(ValueError, match="damaged") as caught:
        unpack(frame)
    assert isinstance(caught.value, TreepackError)
    assert caught.value.path == 'tree["batch"][1]["text"]'


@pytest.mark.parametrize("size", [2, 1000])
def test_a_repeated_key_is_damage(size):
    mapping = {f"k{index}": index for index in range(size - 2)} | {"first": 1, "other": 2}
    for tree in mapping, [mapping] * 3, set(mapping):
        with pytest.raises(UnpackError, match="damaged"):
            unpack(pack(tree).replace(b"other", b"first"))
