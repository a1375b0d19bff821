"""dateutil's time zones."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import Any

from dateutil import tz

from treepack._types.kind import Kind, damaged, parts, quote, value_kind
from treepack._types.stdlib.times import is_zone_key
from treepack.errors import PackError, UnpackError

_UTC, _OFFSET, _FILE, _RULE, _LOCAL = (
    f"dateutil.tz{name}" for name in ("utc", "offset", "file", "str", "local")
)
_LONGEST_RULE = 128


def _decode_utc(state: Any) -> Any:
    if state is not None:
        raise damaged(_UTC)
    return tz.UTC


def _decode_offset(state: Any) -> Any:
    name, offset = parts(state, _OFFSET, None, timedelta)
    if name is not None and type(name) is not str:
        raise damaged(_OFFSET)
    return tz.tzoffset(name, offset)


def _encode_offset(zone: Any) -> Any:
    if type(name := zone.tzname(None)) not in (str, type(None)):
        raise PackError(f"the name of a tzoffset must be a str or None, not {name!r}")
    return name, zone.utcoffset(None)


def _encode_file(zone: Any) -> str:
    """Its key. Older versions keep only the file's name, and `/etc/localtime` is a link."""
    paths = zone._filename, os.path.realpath(zone._filename)
    for key in getattr(zone, "key", None), *(path.rpartition("zoneinfo/")[2] for path in paths):
        if is_zone_key(key) and type(found := tz.gettz(key)) is tz.tzfile and found == zone:
            return str(key)
    raise PackError(f"{zone!r} cannot be found again by key: use dateutil.tz.gettz(key)")


def _decode_file(key: Any) -> Any:
    if not is_zone_key(key):
        raise damaged(_FILE)
    if not isinstance(zone := tz.gettz(key), tz.tzfile):
        raise UnpackError(
            f"time zone {quote(key)} is not known here: install or update the tzdata package"
        )
    return zone


def _encode_rule(zone: Any) -> Any:
    if len(zone._s) > _LONGEST_RULE:
        raise PackError(f"the text of a tzstr may have at most {_LONGEST_RULE} characters")
    return zone._s, zone != tz.tzstr(zone._s)


def _decode_rule(state: Any) -> Any:
    text, posix_offset = parts(state, _RULE, str, bool)
    if len(text) > _LONGEST_RULE:
        raise damaged(_RULE)
    return tz.tzstr(text, posix_offset)


def _encode_local(zone: Any) -> Any:
    return zone._std_offset, zone._dst_offset, *zone._tznames


def _decode_local(state: Any) -> Any:
    """The parser gives one for "Z" on a machine that keeps UTC."""
    standard, summer, *names = parts(state, _LOCAL, timedelta, timedelta, str, str)
    zone: Any = tz.tzlocal()
    if standard == summer:
        zone._std_offset = zone._dst_offset = standard
        zone._dst_saved, zone._hasdst, zone._tznames = timedelta(0), False, tuple(names)
    elif _encode_local(zone) != state:
        # It asks the system when summer time is.
        raise UnpackError(
            f"a time is in the sender's local zone, {quote(names[0])}, and this machine's differs: "
            "the sender can use dateutil.tz.gettz(key)"
        )
    return zone


# Times subtract by the wall clock if their zone is one object.
KINDS: dict[type, Kind] = {
    tz.tzutc: value_kind(_UTC, lambda _: None, _decode_utc, feature="library values"),
    tz.tzoffset: value_kind(_OFFSET, _encode_offset, _decode_offset, feature="library values"),
    tz.tzfile: value_kind(_FILE, _encode_file, _decode_file, feature="library values", shared=True),
    tz.tzstr: value_kind(_RULE, _encode_rule, _decode_rule, feature="library values", shared=True),
    tz.tzlocal: value_kind(
        _LOCAL, _encode_local, _decode_local, feature="library values", shared=True
    ),
}
