"""Finds the classes that pydantic makes for generic models, such as `Box[int]`.

Such a class may not be in any module's namespace, so it cannot be looked up by name as others are.
"""

from __future__ import annotations

from collections.abc import Iterable

from treepack._types.kind import default_name


def find_parametrized(name: str, origins: Iterable[type | None]) -> type | None:
    """The existing class with this name that parametrizes one of `origins`. This creates none."""
    for origin in filter(None, origins):
        subclasses: list[type] = type.__subclasses__(origin)
        # Search the newest first. If a type argument was redefined, the class that was made for its
        # old definition has the same name, and stays in this list until it is garbage collected.
        for cls in reversed(subclasses):
            made_from = vars(cls).get("__pydantic_generic_metadata__", {}).get("origin")
            if made_from is origin and default_name(cls) == name:
                return cls
    return None
