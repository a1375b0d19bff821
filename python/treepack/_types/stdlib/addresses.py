"""The standard library's IP addresses, interfaces and networks, stored as their text."""

from __future__ import annotations

import ipaddress
from typing import Any

from treepack._types.kind import Kind, cost_per_character, damaged, value_kind


def _kind(cls: type) -> Kind:
    name = f"ipaddress.{cls.__name__}"

    def decode(text: Any) -> Any:
        if type(text) is not str:
            raise damaged(name)
        return cls(text)

    return value_kind(name, str, decode, feature="library values", cost=cost_per_character(32))


_CLASSES = (
    *(ipaddress.IPv4Address, ipaddress.IPv4Interface, ipaddress.IPv4Network),
    *(ipaddress.IPv6Address, ipaddress.IPv6Interface, ipaddress.IPv6Network),
)
KINDS: dict[type, Kind] = {cls: _kind(cls) for cls in _CLASSES}
