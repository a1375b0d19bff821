"""Dates and times are made from their numbers, with no constructor to check them."""

import datetime as dt
import pickle
from zoneinfo import ZoneInfo

import pytest

from format.craft import Craft
from support.roundtrip import refusal, round_trip
from treepack import UnpackError, pack, unpack

ZONES = [None, dt.UTC, dt.timezone(dt.timedelta(hours=-3), "BRT"), ZoneInfo("Europe/Paris")]


def test_every_date():
    dates = list(map(dt.date.fromordinal, range(1, dt.date.max.toordinal() + 1)))
    assert unpack(pack(dates)) == dates


@pytest.mark.parametrize("zone", ZONES, ids=str)
def test_a_datetime_is_the_one_that_its_constructor_makes(zone):
    start = dt.datetime(1999, 12, 30, tzinfo=zone)
    step = dt.timedelta(hours=17, seconds=61, microseconds=70_001)
    times = [(start + n * step).replace(fold=n % 2) for n in range(3000)]
    times += [dt.datetime.min.replace(tzinfo=zone), dt.datetime.max.replace(tzinfo=zone)]
    for found in round_trip(times), list(map(round_trip, times)):
        assert list(map(pickle.dumps, found)) == list(map(pickle.dumps, times))
        assert list(map(hash, found)) == list(map(hash, times))


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[(0, 0), (0, 10_000), (0, 1900), (0, 2023), (1, 0), (1, 13), (2, 0), (2, 30), (2, 257)],
        *[(3, 24), (4, 60), (5, 60), (5, -1), (6, 10**6), (7, 2), (8, 1)],
    ],
)
def test_a_time_that_does_not_exist(rows, field, value):
    def frame(fields):
        craft = Craft()
        parts = [
            craft.column("none", rows) if it is None else craft.ints(it, rows) for it in fields
        ]
        states = craft.column("tuple", rows, 9, *parts)
        times = craft.custom(0, "datetime", states, n=rows)
        return craft.frame(craft.list(times, rows))

    fields = [2024, 2, 29, 23, 59, 59, 999_999, 1, None]
    assert unpack(frame(fields)) == [dt.datetime(*fields[:7])] * rows
    fields[field] = value
    with pytest.raises(UnpackError, match=r"tree\[0\]"):
        unpack(frame(fields))


def test_equal_zones_are_stored_once_and_their_names_tell_them_apart():
    def times(name):
        return [dt.time(tzinfo=dt.timezone(dt.timedelta(hours=1), name(n))) for n in range(1000)]

    alike = times(lambda n: "Central European" + " Time" * (n % 2))
    assert pack(alike).count(b"Central European") == 2
    assert len({id(it.tzinfo) for it in round_trip(alike)}) == 2
    assert [it.tzname() for it in unpack(pack(times(str)))] == list(map(str, range(1000)))


def test_an_unknown_zone_is_refused_with_the_path_of_its_time():
    class Local(dt.tzinfo):
        pass

    times = [dt.datetime(2026, 1, 1, tzinfo=Local() if n == 31 else dt.UTC) for n in range(50)]
    assert refusal(times, "tzinfo").path.startswith("tree[31]")
