"""Dates, times and time zones. Only the zones are converted in Python: see src/types/times.rs."""

from __future__ import annotations

import pickle
import re
from datetime import date, datetime, time, timedelta, timezone
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from treepack._native import Native
from treepack._types.kind import VALUE, Hook, Kind, damaged, native_kind, quote
from treepack.errors import PackError, UnpackError

# A key is a path in the time zone database. With no dots and no leading slash, it cannot escape it.
_ZONE_KEY = re.compile(r"[A-Za-z][\w+-]{0,63}(/[A-Za-z][\w+-]{0,63}){0,3}", re.ASCII)


def _decode_timezone(state: tuple[Any, ...]) -> timezone:
    if len(state) not in (1, 2):
        raise damaged("timezone")
    return timezone(*state)


def is_zone_key(key: Any) -> bool:
    """Whether `key` is safe to look up, and names the same zone on every machine."""
    # "localtime" is a different zone on each machine.
    return type(key) is str and key != "localtime" and _ZONE_KEY.fullmatch(key) is not None


def _encode_zone(zone: ZoneInfo) -> str:
    try:
        zone.__reduce__()  # This fails for a zone from `ZoneInfo.from_file`. Nothing else tells.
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


def _zone_kind(name: str, encode: Hook, decode: Hook, state_class: type) -> Kind:
    native = Native.from_functions(name, encode, decode, state_class)
    # A column of datetimes has few distinct zones, so each is stored once.
    return native_kind(VALUE, name, native)._replace(repeats=True)


KINDS: dict[type, Kind] = {
    **{
        cls: native_kind(VALUE, cls.__name__, Native.time(cls))
        for cls in (date, time, datetime, timedelta)
    },
    timezone: _zone_kind("timezone", vars(timezone)["__getinitargs__"], _decode_timezone, tuple),
    ZoneInfo: _zone_kind("ZoneInfo", _encode_zone, _decode_zone, str),
}
