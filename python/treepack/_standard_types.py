"""The standard library's values and containers, in the states that docs/format.md gives them.

A state comes from the frame, so each decoder checks its types before it builds anything.
"""

from __future__ import annotations

import decimal
import pickle
import re
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import date, datetime, time, timedelta, timezone
from operator import attrgetter
from pathlib import PosixPath, PurePath, PurePosixPath, PureWindowsPath, WindowsPath
from types import SimpleNamespace
from typing import Any
from uuid import UUID, SafeUUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from treepack._hooks import CONTAINER, VALUE, BuiltIn, cost_per_character, damaged, parts, quote
from treepack.errors import PackError, UnpackError

# Making a range divides its bounds, which takes quadratic time.
_RANGE_BITS = 4096
# Even an empty deque has room for 64 items.
_DEQUE_BLOCK = 512
# No dots and no leading slash, so a key cannot lead out of the time zone database.
_ZONE_KEY = re.compile(r"[A-Za-z][\w+-]{0,63}(/[A-Za-z][\w+-]{0,63}){0,3}", re.ASCII)
# The caller's context could change the exponent's letter, or turn bad text into NaN.
_DECIMAL_CONTEXT = decimal.Context(capitals=1, traps=[decimal.InvalidOperation])
_FACTORIES = {
    kind.__name__: kind
    for group in (
        (object, bool, int, float, complex, str, bytes, bytearray),
        (list, tuple, dict, set, frozenset),
    )
    for kind in group
}

_bounds = attrgetter("start", "stop", "step")
_CLOCK = ("hour", "minute", "second", "microsecond", "fold", "tzinfo")


def _decode_complex(state: Any) -> complex:
    if type(state) is tuple and len(state) == 2:
        real, imag = state
        if type(real) is float and type(imag) is float:
            return complex(real, imag)
    raise damaged("complex")


def _encode_range(value: range) -> Any:
    state = _bounds(value)
    if max(map(int.bit_length, state)) > _RANGE_BITS:
        raise PackError(f"a range's bounds may have at most {_RANGE_BITS} bits")
    return state


def _decode_range(state: Any) -> range:
    if max(map(int.bit_length, parts(state, "range", int, int, int))) > _RANGE_BITS:
        raise damaged("range")
    return range(*state)


def _decode_slice(state: Any) -> slice:
    return slice(*parts(state, "slice", None, None, None))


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


def _encode_timezone(zone: Any) -> Any:
    return zone.__getinitargs__()


def _decode_timezone(state: Any) -> timezone:
    if type(state) is not tuple or len(state) not in (1, 2):
        raise damaged("timezone")
    return timezone(*state)


def _is_zone_key(key: Any) -> bool:
    # "localtime" is a different zone on each machine.
    return type(key) is str and key != "localtime" and _ZONE_KEY.fullmatch(key) is not None


def _encode_zone(zone: ZoneInfo) -> str:
    try:
        zone.__reduce__()  # The only way to ask whether it was read from a file.
    except pickle.PicklingError:
        raise PackError(
            "a ZoneInfo read from a file cannot be found again by key: use ZoneInfo(key)"
        ) from None
    if not _is_zone_key(zone.key):
        raise PackError(f"ZoneInfo key {zone.key!r} is not portable: use one like 'Europe/Paris'")
    return zone.key


def _decode_zone(key: Any) -> ZoneInfo:
    if not _is_zone_key(key):
        raise damaged("ZoneInfo")
    try:
        return ZoneInfo(key)
    except ZoneInfoNotFoundError:
        raise UnpackError(
            f"time zone {quote(key)} is not known here: install or update the tzdata package"
        ) from None


def _decode_decimal(text: Any) -> decimal.Decimal:
    if type(text) is not str:
        raise damaged("Decimal")
    try:
        return decimal.Decimal(text, _DECIMAL_CONTEXT)
    except decimal.InvalidOperation:
        raise damaged("Decimal") from None


def _encode_uuid(value: UUID) -> Any:
    return value.bytes, value.is_safe._value_


_SAFETY = {member.value: member for member in SafeUUID}


def _decode_uuid(state: Any) -> UUID:
    if type(state) is tuple and len(state) == 2:
        raw, safety = state
        if type(raw) is bytes and (safety is None or (type(safety) is int and safety in _SAFETY)):
            return UUID(bytes=raw, is_safe=_SAFETY[safety])
    raise damaged("UUID")


def _encode_windows_path(path: PurePath) -> str:
    text = str(path)
    if type(path)(text).parts != path.parts:
        raise PackError(f"the path with parts {path.parts} reads differently as text: {text!r}")
    return text


def _path(cls: type[PurePath]) -> BuiltIn:
    name = cls.__name__

    def decode(text: Any) -> PurePath:
        if type(text) is not str:
            raise damaged(name)
        try:
            return cls(text)
        except NotImplementedError:
            raise UnpackError(
                f"a {name} cannot be made on this system: the sender can pack a Pure{name}"
            ) from None

    encode = _encode_windows_path if issubclass(cls, PureWindowsPath) else str
    return BuiltIn(VALUE, name, encode, decode, cost=cost_per_character(8))


def _dict_with_attributes(cls: Any) -> BuiltIn:
    """These hold attributes as well as items, and a torch `state_dict()` uses that."""
    name = cls.__name__

    def encode(mapping: Any) -> Any:
        # Through the class: an attribute of the instance could be called `items`.
        return dict(cls.items(mapping)), vars(mapping) or None

    def decode(content: Any, attributes: Any) -> Any:
        if type(content) is not dict or not (attributes is None or type(attributes) is dict):
            raise damaged(name)
        mapping = cls(content)
        if attributes:
            vars(mapping).update(attributes)
        return mapping

    return BuiltIn(CONTAINER, name, encode, decode)


def _encode_defaultdict(mapping: defaultdict[Any, Any]) -> Any:
    factory = mapping.default_factory
    if factory is None:
        return dict(mapping), None
    name = getattr(factory, "__name__", "")
    if _FACTORIES.get(name) is not factory:
        raise PackError(
            f"a defaultdict's factory must be a builtin type such as list or int, not {factory!r}: "
            "convert it with dict(...)"
        )
    return dict(mapping), name


def _decode_defaultdict(content: Any, factory: Any) -> defaultdict[Any, Any]:
    if type(content) is dict:
        if factory is None:
            return defaultdict(None, content)
        if type(factory) is str and factory in _FACTORIES:
            return defaultdict(_FACTORIES[factory], content)
    raise damaged("defaultdict")


def _encode_deque(items: deque[Any]) -> Any:
    return list(items), items.maxlen


def _decode_deque(content: Any, maxlen: Any) -> deque[Any]:
    if type(content) is not list:
        raise damaged("deque")
    if maxlen is not None and (type(maxlen) is not int or maxlen < len(content)):
        raise damaged("deque")
    return deque(content, maxlen)


def _encode_namespace(namespace: SimpleNamespace) -> Any:
    return vars(namespace), None


def _decode_namespace(content: Any, extra: Any) -> SimpleNamespace:
    if type(content) is not dict or extra is not None:
        raise damaged("SimpleNamespace")
    namespace = SimpleNamespace()
    vars(namespace).update(content)
    return namespace


TYPES: dict[type, BuiltIn] = {
    complex: BuiltIn(VALUE, "complex", attrgetter("real", "imag"), _decode_complex),
    range: BuiltIn(VALUE, "range", _encode_range, _decode_range),
    slice: BuiltIn(VALUE, "slice", _bounds, _decode_slice),
    date: BuiltIn(VALUE, "date", date.toordinal, _decode_date),
    time: BuiltIn(VALUE, "time", attrgetter(*_CLOCK), _decode_time),
    datetime: BuiltIn(
        VALUE, "datetime", attrgetter("year", "month", "day", *_CLOCK), _decode_datetime
    ),
    timedelta: BuiltIn(
        VALUE, "timedelta", attrgetter("days", "seconds", "microseconds"), _decode_timedelta
    ),
    timezone: BuiltIn(VALUE, "timezone", _encode_timezone, _decode_timezone),
    ZoneInfo: BuiltIn(VALUE, "ZoneInfo", _encode_zone, _decode_zone),
    decimal.Decimal: BuiltIn(
        VALUE,
        "Decimal",
        _DECIMAL_CONTEXT.to_sci_string,
        _decode_decimal,
        cost=cost_per_character(1),
    ),
    UUID: BuiltIn(VALUE, "UUID", _encode_uuid, _decode_uuid),
    **{cls: _path(cls) for cls in (PurePosixPath, PureWindowsPath, PosixPath, WindowsPath)},
    OrderedDict: _dict_with_attributes(OrderedDict),
    Counter: _dict_with_attributes(Counter),
    defaultdict: BuiltIn(CONTAINER, "defaultdict", _encode_defaultdict, _decode_defaultdict),
    deque: BuiltIn(CONTAINER, "deque", _encode_deque, _decode_deque, cost=lambda _: _DEQUE_BLOCK),
    SimpleNamespace: BuiltIn(CONTAINER, "SimpleNamespace", _encode_namespace, _decode_namespace),
}
