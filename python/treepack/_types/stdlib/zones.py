"""`ZoneInfo`, stored as its key in the time zone database."""

from __future__ import annotations

import pickle
import re
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from treepack._types.kind import Kind, damaged, quote
from treepack._types.stdlib.times import zone_kind
from treepack.errors import PackError, UnpackError

# A key is a path in the time zone database. With no dots and no leading slash, it cannot escape it.
_ZONE_KEY = re.compile(r"[A-Za-z][\w+-]{0,63}(/[A-Za-z][\w+-]{0,63}){0,3}", re.ASCII)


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


KINDS: dict[type, Kind] = {ZoneInfo: zone_kind("ZoneInfo", _encode_zone, _decode_zone, str)}
