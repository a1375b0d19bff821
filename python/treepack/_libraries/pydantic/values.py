"""The types that pydantic parses field values into: its own time zone, and its URL classes."""

from __future__ import annotations

import datetime
from typing import Any

import pydantic_core
from pydantic import networks

from treepack._types.kind import Kind, cost_per_character, damaged, value_kind
from treepack.errors import PackError

_ZONE = "pydantic_core.TzInfo"
# Older versions of pydantic-core do not export this class, so take it from a parsed value.
_TzInfo: Any = type(
    pydantic_core.SchemaValidator({"type": "datetime"}).validate_python("2000-01-01T00:00Z").tzinfo
)


def _encode_zone(zone: Any) -> int:
    return int(zone.utcoffset(None) // datetime.timedelta(seconds=1))


def _decode_zone(seconds: Any) -> Any:
    if type(seconds) is not int:
        raise damaged(_ZONE)
    return _TzInfo(seconds)


def _url_kind(cls: type, package: str) -> Kind:
    name = f"{package}.{cls.__name__}"

    def encode(url: Any) -> str:
        text = str(url)
        try:
            is_exact = str(cls(text)) == text
        except ValueError:
            is_exact = False
        if not is_exact:
            raise PackError(f"a {name} made from this one's text would differ: pack str(url)")
        return text

    def decode(text: Any) -> Any:
        if type(text) is not str:
            raise damaged(name)
        return cls(text)

    return value_kind(name, encode, decode, feature="library values", cost=cost_per_character(16))


def _is_url_class(export: Any) -> bool:
    # Before pydantic 2.10, its URL types are aliases or annotations of pydantic-core's two classes.
    is_own_class = isinstance(export, type) and export.__module__ == networks.__name__
    return is_own_class and hasattr(export, "unicode_string")


_EXPORTS: list[Any] = [vars(networks).get(name) for name in networks.__all__]
KINDS: dict[type, Kind] = {
    _TzInfo: value_kind(_ZONE, _encode_zone, _decode_zone, feature="library values"),
    **{
        cls: _url_kind(cls, "pydantic_core")
        for cls in (pydantic_core.Url, pydantic_core.MultiHostUrl)
    },
    **{cls: _url_kind(cls, "pydantic") for cls in filter(_is_url_class, _EXPORTS)},
}
