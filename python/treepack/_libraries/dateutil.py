"""dateutil's time zones.

dateutil has no public way to read a `tzstr`'s text, a `tzlocal`'s offsets or an old `tzfile`'s
name, or to make another machine's `tzlocal`. Only `_private_attribute` and `_fixed_local_zone`
touch its internals, and each raises under a version that has changed them.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from dateutil import tz

from treepack._types.kind import Kind, checked_tuple, damaged, quote, value_kind
from treepack._types.stdlib.zones import is_zone_key
from treepack.errors import PackError, UnpackError

_UTC, _OFFSET, _FILE, _RULE, _LOCAL = (
    f"dateutil.tz{name}" for name in ("utc", "offset", "file", "str", "local")
)
_MAX_RULE_LENGTH = 128


def _private_attribute(zone: Any, name: str) -> Any:
    if not hasattr(zone, name):
        raise PackError(
            f"{zone!r} cannot be read under this version of dateutil: use dateutil.tz.gettz(key)"
        )
    return getattr(zone, name)


def _fixed_local_zone(offset: timedelta, names: tuple[str, ...]) -> Any:
    """The `tzlocal` of a machine that has this offset all year."""
    zone: Any = tz.tzlocal()
    zone._std_offset = zone._dst_offset = offset
    zone._dst_saved, zone._hasdst, zone._tznames = timedelta(0), False, names
    if (zone.utcoffset(None), zone.tzname(None)) != (offset, names[0]):
        raise UnpackError(
            "the sender's local zone cannot be rebuilt under this version of dateutil: "
            "the sender can use dateutil.tz.gettz(key)"
        )
    return zone


def _decode_utc(state: Any) -> Any:
    if state is not None:
        raise damaged(_UTC)
    return tz.UTC


def _decode_offset(state: Any) -> Any:
    name, offset = checked_tuple(state, _OFFSET, None, timedelta)
    if name is not None and type(name) is not str:
        raise damaged(_OFFSET)
    return tz.tzoffset(name, offset)


def _encode_offset(zone: Any) -> Any:
    if type(name := zone.tzname(None)) not in (str, type(None)):
        raise PackError(f"the name of a tzoffset must be a str or None, not {name!r}")
    return name, zone.utcoffset(None)


def _encode_file(zone: Any) -> str:
    for key in _possible_keys(zone):
        if is_zone_key(key) and type(found := tz.gettz(key)) is tz.tzfile and found == zone:
            return str(key)
    raise PackError(f"{zone!r} cannot be found again by key: use dateutil.tz.gettz(key)")


def _possible_keys(zone: Any) -> Iterator[str | None]:
    yield getattr(zone, "key", None)
    # Older versions keep only the file's name, which may be a link such as `/etc/localtime`.
    filename = _private_attribute(zone, "_filename")
    for path in filename, os.path.realpath(filename):
        yield path.rpartition("zoneinfo/")[2]


def _decode_file(key: Any) -> Any:
    if not is_zone_key(key):
        raise damaged(_FILE)
    if not isinstance(zone := tz.gettz(key), tz.tzfile):
        raise UnpackError(
            f"time zone {quote(key)} is not known here: install or update the tzdata package"
        )
    return zone


def _encode_rule(zone: Any) -> Any:
    text = _private_attribute(zone, "_s")
    if len(text) > _MAX_RULE_LENGTH:
        raise PackError(f"the text of a tzstr may have at most {_MAX_RULE_LENGTH} characters")
    # If the text alone gives another zone, this one was made with `posix_offset=True`.
    return text, zone != tz.tzstr(text)


def _decode_rule(state: Any) -> Any:
    text, posix_offset = checked_tuple(state, _RULE, str, bool)
    if len(text) > _MAX_RULE_LENGTH:
        raise damaged(_RULE)
    return tz.tzstr(text, posix_offset)


def _encode_local(zone: Any) -> Any:
    offsets = (_private_attribute(zone, name) for name in ("_std_offset", "_dst_offset"))
    return *offsets, *_private_attribute(zone, "_tznames")


def _decode_local(state: Any) -> Any:
    """A `tzlocal` is common: dateutil's parser returns one for "Z" on a machine set to UTC."""
    standard, daylight, *names = checked_tuple(state, _LOCAL, timedelta, timedelta, str, str)
    if standard == daylight:
        return _fixed_local_zone(standard, tuple(names))
    # A `tzlocal` asks the operating system when daylight saving time applies, so it is right only
    # on a machine in the sender's zone.
    zone = tz.tzlocal()
    if _encode_local(zone) != state:
        raise UnpackError(
            f"a time is in the sender's local zone, {quote(names[0])}, and this machine's differs: "
            "the sender can use dateutil.tz.gettz(key)"
        )
    return zone


# Python subtracts two datetimes by wall-clock time only if their `tzinfo` is the same object. So
# the zones whose offset can vary are `shared`: one object in the tree comes back as one object.
KINDS: dict[type, Kind] = {
    tz.tzutc: value_kind(_UTC, lambda _: None, _decode_utc, feature="library values"),
    tz.tzoffset: value_kind(_OFFSET, _encode_offset, _decode_offset, feature="library values"),
    tz.tzfile: value_kind(_FILE, _encode_file, _decode_file, feature="library values", shared=True),
    tz.tzstr: value_kind(_RULE, _encode_rule, _decode_rule, feature="library values", shared=True),
    tz.tzlocal: value_kind(
        _LOCAL, _encode_local, _decode_local, feature="library values", shared=True
    ),
}
