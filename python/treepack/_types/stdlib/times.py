"""The types of `datetime`. Only `timezone` is converted in Python: see src/types/times.rs."""

from __future__ import annotations

from datetime import date, datetime, time, timedelta, timezone
from typing import Any

from treepack._native import Native
from treepack._types.kind import VALUE, Hook, Kind, damaged, native_kind, scalar_kind


def _decode_timezone(state: tuple[Any, ...]) -> timezone:
    if len(state) not in (1, 2):
        raise damaged("timezone")
    return timezone(*state)


def zone_kind(name: str, encode: Hook, decode: Hook, state_class: type) -> Kind:
    # Many datetimes usually share a few time zones. `repeats` makes the encoder store each distinct
    # zone of a column once, and an index for each datetime.
    return scalar_kind(name, encode, decode, state_class)._replace(repeats=True)


KINDS: dict[type, Kind] = {
    **{
        cls: native_kind(VALUE, cls.__name__, Native.time(cls))
        for cls in (date, time, datetime, timedelta)
    },
    timezone: zone_kind("timezone", vars(timezone)["__getinitargs__"], _decode_timezone, tuple),
}
