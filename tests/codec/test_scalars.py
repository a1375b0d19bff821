import datetime as dt
import decimal
import importlib.resources
import math
import struct
import sys
import uuid
from pathlib import Path, PurePosixPath, PureWindowsPath
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from support.compare import assert_same
from support.roundtrip import refusal, round_trip, round_trip_everywhere
from treepack import UnpackError, pack, unpack

PARIS = ZoneInfo("Europe/Paris")


def from_bits(bits):
    return struct.unpack("<d", struct.pack("<Q", bits))[0]


@pytest.mark.parametrize("value", [None, True, False])
def test_singletons(value):
    assert unpack(pack(value)) is value
    round_trip_everywhere(value)


@pytest.mark.parametrize("bits", [0, 7, 8, 15, 16, 30, 31, 32, 60, 62, 63, 64, 65, 127, 128, 1000])
def test_ints_at_each_width(bits):
    edges = [sign * 2**bits + step for sign in (1, -1) for step in (-1, 0, 1)]
    for value in edges:
        round_trip_everywhere(value)
    round_trip(edges)


def test_an_int_too_long_to_print():
    value = -(7**100_000)
    assert unpack(pack([value])) == [value]


@pytest.mark.parametrize(
    "value",
    [
        *(0.0, -0.0, 1.0, 0.1, 5e-324, 1.7976931348623157e308, math.inf, -math.inf, math.nan),
        *map(from_bits, [0xFFF8_0000_0000_0000, 0x7FF8_0000_DEAD_BEEF, 0x7FF0_0000_0000_0001]),
    ],
)
def test_floats_keep_every_bit(value):
    round_trip_everywhere(value)
    round_trip_everywhere(complex(value, -0.0))
    round_trip_everywhere(complex(-0.0, value))


TEXTS = ["", "a", "a\0", "\x7f", "\x80", "é", "\u0100", "名前", "\uffff", "🙂", "\U0010ffff"]
SURROGATES = ["\ud800", "a\udcffb", "\ud83d\ude42", "\ude42\ud83d"]


@pytest.mark.parametrize("text", TEXTS + SURROGATES, ids=ascii)
@pytest.mark.parametrize("repeats", [1, 7, 300, 70_000])
def test_strings(text, repeats):
    round_trip_everywhere(text * repeats)
    round_trip({text * repeats: "ascii " * 3 + text})


def test_neighbouring_halves_of_a_surrogate_pair_stay_apart():
    round_trip(["\ud83d", "\ude42"] * 50)


@pytest.mark.parametrize("kind", [bytes, bytearray])
@pytest.mark.parametrize("size", [0, 1, 255, 256, 65_536, 3_000_000])
def test_bytes(kind, size):
    round_trip_everywhere(kind(np.random.default_rng(size).bytes(size)))


def test_equal_bytearrays_come_back_as_separate_objects():
    first, second = round_trip([bytearray(b"ab"), bytearray(b"ab")])
    first[0] = 0
    assert second == b"ab"


@pytest.mark.parametrize("source", [memoryview(b"abcdef"), memoryview(b"abcdef")[::-2]])
def test_a_flat_memoryview_of_bytes_comes_back_as_bytes(source):
    assert_same(unpack(pack([source, b"x"])), [source.tobytes(), b"x"])


@pytest.mark.parametrize("code", "?bBhHiIlLqQfd")
def test_any_other_memoryview_keeps_its_format_and_shape(code):
    source = memoryview(np.eye(2, 3, dtype=code).T)
    # On Windows, an `int` comes back as the equal `long`.
    back = {"i": "l", "I": "L"}.get(code, code) if sys.platform == "win32" else code
    expected = memoryview(np.eye(2, 3, dtype=back).T)
    assert_same(unpack(pack([source, memoryview(b"x")])), [expected, b"x"])


def test_a_memoryview_whose_format_would_change_is_refused():
    refusal(memoryview(b"ab").cast("c"), "format 'c'")


def test_a_released_memoryview_is_refused():
    with memoryview(b"abc") as source:
        pass
    assert refusal({"a": source}, "released").path == 'tree["a"]'


@pytest.mark.parametrize(
    "value",
    [
        *(dt.date.min, dt.date.max, dt.date(2024, 2, 29)),
        *(dt.time.min, dt.time.max, dt.time(1, 2, fold=1), dt.time(3, tzinfo=PARIS)),
        *(dt.datetime.min, dt.datetime.max, dt.datetime(2024, 1, 1, tzinfo=dt.UTC)),
        dt.datetime(2024, 10, 27, 2, 30, tzinfo=PARIS),
        dt.datetime(2024, 10, 27, 2, 30, tzinfo=PARIS, fold=1),
        dt.datetime(1, 1, 1, tzinfo=dt.timezone(dt.timedelta(microseconds=-1), "odd")),
        *(dt.timedelta.min, dt.timedelta.max, dt.timedelta(0), dt.timedelta(microseconds=-1)),
        *(dt.UTC, dt.timezone(dt.timedelta(hours=2))),
        *(PARIS, ZoneInfo("America/Argentina/Buenos_Aires"), ZoneInfo("Etc/GMT-14")),
        *map(decimal.Decimal, ["0", "-0", "1.10", "1E+999999", "-Inf", "NaN12", "sNaN", "9" * 500]),
        *(uuid.UUID(int=0), uuid.UUID(int=2**128 - 1)),
        *(Path(), Path("/"), Path("a/../b"), Path("\udcff"), PurePosixPath("//host/a")),
        *map(PureWindowsPath, ["C:\\a\\B", "C:a", "\\\\host\\share\\a"]),
        *(range(0), range(5, 5), range(9, -9, -4), range(2**70, 2**90, 2**65)),
        *(slice(None), slice(1, -1, 2), slice("a", [1.5], {"b": None})),
    ],
    ids=lambda value: ascii(value)[:60],
)
def test_standard_values(value):
    round_trip_everywhere(value)


def test_a_time_zone_keeps_its_name():
    zones = [dt.UTC, dt.timezone(dt.timedelta(0), "GMT"), dt.timezone(dt.timedelta(hours=1))]
    result = unpack(pack(zones))
    assert [zone.tzname(None) for zone in result] == ["UTC", "GMT", "UTC+01:00"]
    assert result[0] is dt.UTC


@pytest.mark.parametrize("key", [None, "Europe/Paris"])
def test_a_zone_read_from_a_file_is_refused(key):
    with (importlib.resources.files("tzdata.zoneinfo") / "Japan").open("rb") as file:
        zone = ZoneInfo.from_file(file, key)
    refusal(dt.datetime(2024, 1, 1, tzinfo=zone), "read from a file")


@pytest.mark.parametrize("safety", uuid.SafeUUID)
def test_a_uuid_keeps_its_safety(safety):
    assert round_trip(uuid.UUID(int=7, is_safe=safety)).is_safe is safety


def test_decimals_do_not_depend_on_the_context():
    value = decimal.Decimal("1.234567E+40")
    frame = pack(value)
    with decimal.localcontext(prec=2, capitals=0):
        assert pack(value) == frame
        result = unpack(frame)
    assert_same(result, value)


def test_a_range_too_large_to_rebuild_quickly_is_refused():
    refusal(range(2**5000), "at most 4096 bits")


@pytest.mark.parametrize("code", "?bhilqBHILQefdgFDG")
def test_numpy_numbers(code):
    round_trip_everywhere(np.dtype(code).type(1))
    round_trip([np.dtype(code).type(number) for number in range(100)])


@pytest.mark.parametrize(
    "value",
    [
        *(np.float32("nan"), np.float64(-0.0), np.uint64(2**64 - 1), np.longdouble(1) / 3),
        *(np.datetime64("2024-01-01"), np.datetime64("NaT", "ns"), np.timedelta64(5, "10ms")),
        *(np.str_(""), np.str_("名\0"), np.bytes_(b""), np.bytes_(b"a\0")),
        *(np.void(b""), np.void(b"ab\0")),
        np.array([(1, [2.5, 3])], [("a", ">i2"), ("b", "f8", 2)])[0],
        np.array([(1, {"a": 2})], "i4,O")[0],
        np.rec.array([(1, 2.5)])[0],
    ],
    ids=ascii,
)
def test_other_numpy_scalars(value):
    round_trip_everywhere(value)


def test_numpy_strings_keep_trailing_zeros():
    assert [len(item) for item in unpack(pack([np.str_("a\0"), np.bytes_(b"a\0\0")]))] == [2, 3]


def test_a_structured_scalar_does_not_change_with_the_frame():
    frame = bytearray(pack(np.array([(1, 2)], "i4,i4")[0]))
    scalar = unpack(frame, copy=True)
    frame[:] = bytes(len(frame))
    assert scalar.item() == (1, 2)


def test_the_masked_constant():
    assert unpack(pack([1, np.ma.masked]))[1] is np.ma.masked


@pytest.mark.parametrize("count", [1, 40])
def test_a_decimal_with_a_space_is_damage(count):
    frame = pack([decimal.Decimal("11.25")] * count).replace(b"11.25", b" 1.25")
    with pytest.raises(UnpackError, match=r"tree\[0\].*damaged"):
        unpack(frame)
