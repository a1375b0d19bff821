"""What pydantic parses fields into: its own time zone, and URLs."""

from __future__ import annotations

import datetime
from typing import Any

import pydantic_core
from pydantic import networks

from treepack._types.kind import Kind, cost_per_character, damaged, value_kind
from treepack.errors import PackError

_ZONE = "pydantic_core.TzInfo"
# Only a newer pydantic-core exports the class.
_TzInfo: Any = type(
    pydantic_core.SchemaValidator({"type": "datetime"}).validate_python("2000-01-01T00:00Z").tzinfo
)


def _encode_zone(zone: Any) -> int:
    return int(zone.utcoffset(None) // datetime.timedelta(seconds=1))


def _decode_zone(seconds: Any) -> Any:
    if type(seconds) is not int:
        raise damaged(_ZONE)
    return _TzInfo(seconds)


def _url(cls: type, package: str) -> Kind:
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


# Before pydantic 2.10, its URL types are annotations on pydantic-core's two classes.
_BASES = tuple(vars(networks).get(name, ()) for name in ("_BaseUrl", "_BaseMultiHostUrl"))
_EXPORTS = (vars(networks).get(name) for name in networks.__all__)
KINDS: dict[type, Kind] = {
    _TzInfo: value_kind(_ZONE, _encode_zone, _decode_zone, feature="library values"),
    **{cls: _url(cls, "pydantic_core") for cls in (pydantic_core.Url, pydantic_core.MultiHostUrl)},
    **{
        cls: _url(cls, "pydantic")
        for cls in _EXPORTS
        if isinstance(cls, type) and issubclass(cls, _BASES)
    },
}
