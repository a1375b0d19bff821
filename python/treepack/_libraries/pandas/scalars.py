"""pandas' scalars, and the zones and frequencies that they share with its columns."""

from __future__ import annotations

import datetime
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from treepack._types.kind import Kind, checked_tuple, damaged, value_kind

_UNITS = "s", "ms", "us", "ns"
_MAX_FREQUENCY_LENGTH = 64


def encode_zone(zone: Any) -> Any:
    """A pytz zone, which pandas 2 uses, as its name or offset in minutes. Others are unchanged."""
    if type(zone).__module__.partition(".")[0] != "pytz":
        return zone
    return zone.zone or zone.utcoffset(None) // datetime.timedelta(minutes=1)


def decode_zone(zone: Any) -> Any:
    if type(zone) in (str, int):
        import pytz

        return pytz.timezone(zone) if type(zone) is str else pytz.FixedOffset(zone)
    if not isinstance(zone, datetime.tzinfo):
        raise damaged("time zone")
    return zone


def encode_frequency(offset: Any) -> Any:
    """The offset's name, or the offset itself if the name omits something, such as holidays."""
    if offset is None:
        return None
    try:
        named = to_offset(offset.freqstr)
    except ValueError:
        return offset
    return offset.freqstr if named == offset and _weekdays(named) == _weekdays(offset) else offset


def _weekdays(offset: Any) -> Any:
    """The working days of the offset's calendar, which `==` on offsets ignores."""
    calendar = getattr(offset, "calendar", None)
    return None if calendar is None else calendar.weekmask.tolist()


def decode_frequency(stored: Any) -> Any:
    if type(stored) is str and len(stored) <= _MAX_FREQUENCY_LENGTH:
        return to_offset(stored)
    if stored is None or isinstance(stored, pd.offsets.BaseOffset):
        return stored
    raise damaged("frequency")


def period_dtype(name: Any) -> Any:
    if type(name) is not str or len(name) > _MAX_FREQUENCY_LENGTH:
        raise damaged("frequency")
    return pd.PeriodDtype(name)


def _encode_timestamp(moment: Any) -> Any:
    return int(moment.asm8.view(np.int64)), moment.unit, moment.fold, encode_zone(moment.tz)


def _decode_timestamp(state: Any) -> Any:
    ticks, unit, fold, zone = checked_tuple(state, "pandas.Timestamp", int, str, int, None)
    if unit not in _UNITS or (utc := pd.Timestamp(np.datetime64(ticks, unit))) is pd.NaT:
        raise damaged("pandas.Timestamp")
    if zone is None:
        return utc.replace(fold=fold) if fold else utc
    return utc.tz_localize("UTC").tz_convert(decode_zone(zone))


def _decode_timedelta(state: Any) -> Any:
    ticks, unit = checked_tuple(state, "pandas.Timedelta", int, str)
    if unit not in _UNITS or (duration := pd.Timedelta(np.timedelta64(ticks, unit))) is pd.NaT:
        raise damaged("pandas.Timedelta")
    return duration


def _decode_period(state: Any) -> Any:
    ordinal, name = checked_tuple(state, "pandas.Period", int, str)
    return pd.Period(ordinal=ordinal, freq=period_dtype(name).freq)


def _decode_interval(state: Any) -> Any:
    return pd.Interval(*checked_tuple(state, "pandas.Interval", None, None, str))


def _singleton_kind(name: str, value: object) -> Kind:
    def decode(state: Any) -> object:
        if state is not None:
            raise damaged(name)
        return value

    return value_kind(name, lambda _: None, decode, feature="more types")


KINDS: dict[type, Kind] = {
    type(pd.NA): _singleton_kind("pandas.NA", pd.NA),
    type(pd.NaT): _singleton_kind("pandas.NaT", pd.NaT),
    pd.Timestamp: value_kind(
        "pandas.Timestamp", _encode_timestamp, _decode_timestamp, feature="more types"
    ),
    pd.Timedelta: value_kind(
        "pandas.Timedelta",
        lambda duration: (int(duration.asm8.view(np.int64)), duration.unit),
        _decode_timedelta,
        feature="more types",
    ),
    pd.Period: value_kind(
        "pandas.Period", attrgetter("ordinal", "freqstr"), _decode_period, feature="more types"
    ),
    pd.Interval: value_kind(
        "pandas.Interval",
        attrgetter("left", "right", "closed"),
        _decode_interval,
        feature="more types",
    ),
}
