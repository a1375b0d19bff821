"""Text that is stored as its code points, and text that is stored as UTF-8."""

import sys

import pytest

from support.roundtrip import round_trip, round_trip_everywhere
from treepack import pack, unpack, view

TEXTS = ["é", "名", "\ud800", "名a", "a" * 9 + "名", "\U0001f642名"]


@pytest.mark.parametrize("length", [1, 15, 16, 300, 20_000])
@pytest.mark.parametrize("unit", TEXTS, ids=ascii)
def test_no_copy_is_left_in_the_string(unit, length):
    text = "".join([unit] * length + ["."])
    size = sys.getsizeof(text)
    round_trip_everywhere(text)
    assert view(pack({text: 1, "other": text}))[text] == 1
    assert sys.getsizeof(text) == sys.getsizeof(round_trip(text)) == size


def test_chinese_takes_two_bytes_for_a_character():
    assert len(pack("名" * 10_000)) < 20_200


def test_one_character_that_is_not_ascii_in_every_place():
    texts = ["a" * at + "é" + "a" * (size - at) for size in range(70) for at in range(size + 1)]
    assert [unpack(pack(text)) for text in texts] == texts
    assert [unpack(pack({text: 0})) for text in texts] == [{text: 0} for text in texts]


@pytest.mark.parametrize("letter", ["a", "é"])
def test_text_stored_wider_than_it_needs_equals_the_narrow_string(letter):
    frame = pack("名" * 20).replace("名".encode("utf-16-le"), letter.encode("utf-16-le"))
    assert unpack(frame) in {letter * 20}
    assert unpack(frame).isascii() == letter.isascii()
