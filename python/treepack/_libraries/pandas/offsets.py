"""pandas' date offsets, each stored as its constructor's arguments."""

from __future__ import annotations

import datetime
from typing import Any

import numpy as np
import pandas as pd

from treepack._types.kind import Kind, checked_tuple, damaged, value_kind
from treepack.errors import PackError

_NAME = "pandas.offset"
_CLASSES = {
    cls.__name__: cls
    for cls in vars(pd.offsets).values()
    if isinstance(cls, type)
    and issubclass(cls, pd.offsets.BaseOffset)
    and cls not in (pd.offsets.BaseOffset, pd.offsets.Tick)
}
_SCALARS = int, float, str, type(None), datetime.time, datetime.timedelta, np.number, np.datetime64


def _encode(offset: Any) -> Any:
    options = dict(offset.kwds)
    calendar = options.pop("calendar", None)
    if calendar is not None:
        calendar = calendar.weekmask.tolist(), calendar.holidays
    # `weekday` may be a dateutil object such as `MO(2)`, the second Monday. Store it as two ints.
    day: Any = options.get("weekday")
    if type(day).__module__.startswith("dateutil."):
        options["weekday"] = day.weekday, day.n
    state = type(offset).__name__, offset.n, offset.normalize, options, calendar
    if not _are_plain(options) or _decode(state) != offset:
        raise PackError(f"{offset!r} would not be made again from its arguments: pack those")
    return state


def _are_plain(options: dict[Any, Any]) -> bool:
    """Whether every option is a scalar, or a tuple or list of scalars."""
    groups = (value if type(value) in (tuple, list) else [value] for value in options.values())
    return all(isinstance(item, _SCALARS) for group in groups for item in group)


def _cost(state: Any) -> int:
    *_, options, calendar = checked_tuple(state, _NAME, str, int, bool, dict, None)
    count = sum(len(value) for value in options.values() if type(value) in (tuple, list, str))
    if calendar is not None:
        weekmask, holidays = checked_tuple(calendar, _NAME, list, np.ndarray)
        count += len(weekmask) + holidays.size
    return 64 * count


def _decode(state: Any) -> Any:
    name, count, normalize, options, calendar = state
    if name not in _CLASSES or not _are_plain(options):
        raise damaged(_NAME)
    options = dict(options)
    if calendar is not None:
        options["calendar"] = np.busdaycalendar(*calendar)
    if type(options.get("weekday")) is tuple:
        from dateutil.relativedelta import weekday

        options["weekday"] = weekday(*options["weekday"])
    return _CLASSES[name](count, normalize, **options)


KINDS: dict[type, Kind] = dict.fromkeys(
    _CLASSES.values(), value_kind(_NAME, _encode, _decode, feature="library values", cost=_cost)
)
