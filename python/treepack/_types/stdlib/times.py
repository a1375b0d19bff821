"""Dates, times and time zones."""

from __future__ import annotations

import pickle
import re
from datetime import date, datetime, time, timedelta, timezone
from operator import attrgetter
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from treepack._native import Native
from treepack._types.kind import (
    Hook,
    Kind,
    damaged,
    quote,
    value_kind,
)
from treepack.errors import PackError, UnpackError

# No dots and no leading slash, so a key cannot lead out of the time zone database.
_ZONE_KEY = re.compile(r"[A-Za-z][\w+-]{0,63}(/[A-Za-z][\w+-]{0,63}){0,3}", re.ASCII)
_CLOCK = ("hour", "minute", "second", "microsecond", "fold", "tzinfo")


def _decode_date(state: Any) -> date:
    if type(state) is not int:
        raise damaged("date")
    return date.fromordinal(state)


# The constructors below check their own arguments: each must be a small integer or a tzinfo.
def _decode_time(state: Any) -> time:
    if type(state) is not tuple or len(state) != 6:
        raise damaged("time")
    hour, minute, second, microsecond, fold, zone = state
    return time(hour, minute, second, microsecond, zone, fold=fold)


def _decode_datetime(state: Any) -> datetime:
    if type(state) is not tuple or len(state) != 9:
        raise damaged("datetime")
    year, month, day, hour, minute, second, microsecond, fold, zone = state
    if fold == 0:  # A keyword argument would double the time of the usual case.
        return datetime(year, month, day, hour, minute, second, microsecond, zone)
    return datetime(year, month, day, hour, minute, second, microsecond, zone, fold=fold)


def _decode_timedelta(state: Any) -> timedelta:
    if type(state) is tuple and len(state) == 3:
        days, seconds, microseconds = state
        if type(days) is type(seconds) is type(microseconds) is int:
            return timedelta(days, seconds, microseconds)
    raise damaged("timedelta")


def _decode_timezone(state: Any) -> timezone:
    if type(state) is not tuple or len(state) not in (1, 2):
        raise damaged("timezone")
    return timezone(*state)


def is_zone_key(key: Any) -> bool:
    # "localtime" is a different zone on each machine.
    return type(key) is str and key != "localtime" and _ZONE_KEY.fullmatch(key) is not None


def _encode_zone(zone: ZoneInfo) -> str:
    try:
        zone.__reduce__()  # The only way to ask whether it was read from a file.
    except pickle.PicklingError:
        raise PackError(
            "a ZoneInfo read from a file cannot be found again by key: use ZoneInfo(key)"
        ) from None
    if not is_zone_key(zone.key):
        raise PackError(f"ZoneInfo key {zone.key!r} is not portable: use one like 'Europe/Paris'")
    return zone.key


def _decode_zone(key: Any) -> ZoneInfo:
    if not is_zone_key(key):
        raise damaged("ZoneInfo")
    try:
        return ZoneInfo(key)
    except ZoneInfoNotFoundError:
        raise UnpackError(
            f"time zone {quote(key)} is not known here: install or update the tzdata package"
        ) from None


def _time(cls: type, encode: Hook, decode: Hook) -> Kind:
    return value_kind(cls.__name__, encode, decode, native=Native.time(cls))


def _zone(name: str, encode: Hook, decode: Hook, state: type) -> Kind:
    native = Native.called(encode, decode, state)
    return value_kind(name, encode, decode, native=native)._replace(repeats=True)


KINDS: dict[type, Kind] = {
    date: _time(date, date.toordinal, _decode_date),
    time: _time(time, attrgetter(*_CLOCK), _decode_time),
    datetime: _time(datetime, attrgetter("year", "month", "day", *_CLOCK), _decode_datetime),
    timedelta: _time(timedelta, attrgetter("days", "seconds", "microseconds"), _decode_timedelta),
    timezone: _zone("timezone", vars(timezone)["__getinitargs__"], _decode_timezone, tuple),
    ZoneInfo: _zone("ZoneInfo", _encode_zone, _decode_zone, str),
}
