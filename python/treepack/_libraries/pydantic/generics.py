"""pydantic makes a class for `Box[int]`, which may be in no module's namespace."""

from __future__ import annotations

from collections.abc import Iterable

from treepack._types.kind import default_name


def find_parametrized(name: str, origins: Iterable[type | None]) -> type | None:
    """The class of this name that the program has made from one of `origins`. None is made here."""
    for origin in filter(None, origins):
        subclasses: list[type] = type.__subclasses__(origin)
        # Newest first: an earlier definition of an argument lingers until it is collected.
        for cls in reversed(subclasses):
            made_from = vars(cls).get("__pydantic_generic_metadata__", {}).get("origin")
            if made_from is origin and default_name(cls) == name:
                return cls
    return None
