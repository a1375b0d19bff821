"""pytz's time zones. One with summer time has an object for each offset that it has had."""

from __future__ import annotations

import datetime
from typing import Any

import pytz

from treepack._types.kind import Kind, damaged, parts, quote, value_kind
from treepack._types.stdlib.times import is_zone_key
from treepack.errors import PackError, UnpackError

_NAME = "pytz.timezone"


def _encode(zone: Any) -> Any:
    if zone.zone is None:
        return zone.utcoffset(None) // datetime.timedelta(minutes=1)
    if zone.zone not in pytz.all_timezones_set:
        raise PackError(f"{zone!r} cannot be found again by key: use pytz.timezone(key)")
    is_fixed = not isinstance(zone, pytz.tzinfo.DstTzInfo)
    return zone.zone, None if is_fixed else (zone._utcoffset, zone._dst, zone._tzname)


def _decode(state: Any) -> Any:
    if type(state) is int:
        return pytz.FixedOffset(state)
    key, period = parts(state, _NAME, str, None)
    if not is_zone_key(key):
        raise damaged(_NAME)
    if period is not None:
        parts(period, _NAME, datetime.timedelta, datetime.timedelta, str)
    try:
        zone: Any = pytz.timezone(key)
        return zone if period is None else zone._tzinfos[period]
    except (KeyError, AttributeError):
        raise UnpackError(
            f"time zone {quote(key)} differs or is unknown here: update pytz"
        ) from None


_KIND = value_kind(_NAME, _encode, _decode, feature="library values")
KINDS: dict[type, Kind] = {type(pytz.utc): _KIND, type(pytz.FixedOffset(1)): _KIND}


def kind_of(cls: type) -> Kind | None:
    """Each zone has a class of its own."""
    return _KIND if issubclass(cls, pytz.tzinfo.BaseTzInfo) else None
