"""msgspec's `UNSET`."""

from __future__ import annotations

from typing import Any

import msgspec

from treepack._types.kind import Kind, damaged, value_kind

_NAME = "msgspec.UNSET"


def _decode(state: Any) -> Any:
    if state is not None:
        raise damaged(_NAME)
    return msgspec.UNSET


KINDS: dict[type, Kind] = {
    msgspec.UnsetType: value_kind(_NAME, lambda _: None, _decode, feature="library values")
}
