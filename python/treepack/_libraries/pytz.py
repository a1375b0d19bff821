"""pytz's time zones.

For a zone whose offset has changed, as with daylight saving time, pytz has a separate `tzinfo`
object for each period: each distinct (UTC offset, DST offset, abbreviation).
"""

from __future__ import annotations

import datetime
from typing import Any

import pytz

from treepack._types.kind import Kind, checked_tuple, damaged, quote, value_kind
from treepack._types.stdlib.zones import is_zone_key
from treepack.errors import PackError, UnpackError

_NAME = "pytz.timezone"


def _encode(zone: Any) -> Any:
    if zone.zone is None:
        return zone.utcoffset(None) // datetime.timedelta(minutes=1)
    if zone.zone not in pytz.all_timezones_set:
        raise PackError(f"{zone!r} cannot be found again by key: use pytz.timezone(key)")
    if not isinstance(zone, pytz.tzinfo.DstTzInfo):
        return zone.zone, None
    # The object gives the values of its own period for any date.
    moment = datetime.datetime(2000, 1, 1, tzinfo=zone)
    return zone.zone, (moment.utcoffset(), moment.dst(), moment.tzname())


def _decode(state: Any) -> Any:
    if type(state) is int:
        return pytz.FixedOffset(state)
    key, period = checked_tuple(state, _NAME, str, None)
    if not is_zone_key(key):
        raise damaged(_NAME)
    if period is not None:
        checked_tuple(period, _NAME, datetime.timedelta, datetime.timedelta, str)
    try:
        zone: Any = pytz.timezone(key)
        # This is our only use of pytz's internals. The public `localize` finds a period only from a
        # date, and pytz's unpickler would add an unknown period to the zone instead of failing.
        return zone if period is None else zone._tzinfos[period]
    except (KeyError, AttributeError):
        raise UnpackError(
            f"time zone {quote(key)} differs or is unknown here: update pytz"
        ) from None


_KIND = value_kind(_NAME, _encode, _decode, feature="library values")
KINDS: dict[type, Kind] = {type(pytz.utc): _KIND, type(pytz.FixedOffset(1)): _KIND}


def kind_of(cls: type) -> Kind | None:
    """pytz generates a class for each zone, so they are matched by their base class."""
    return _KIND if issubclass(cls, pytz.tzinfo.BaseTzInfo) else None
