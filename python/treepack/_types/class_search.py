"""Finds the unregistered record or enum class that a frame names, without importing anything."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from treepack._types import families, registry
from treepack._types.kind import REGISTERED, default_name

# A name comes from the frame, so the work of following it is bounded.
_MAX_NESTING = 64


def find_class(name: str, *, trusted: bool) -> type | None:
    """The class whose default name (`module:qualname`) is `name`, if the frame may build it.

    A trusted frame may build any record or enum of an imported module. Another frame may build only
    a parametrization of a registered generic class, such as `Box[int]`, or a subclass of a class
    that is registered with `subclasses=True`.
    """
    if trusted and (cls := _find_imported(name)):
        return cls
    # A copy, since another thread may register a class meanwhile.
    registrations = list(registry.by_name.values())
    if "[" in name:
        origins = [_find_imported(name.partition("[")[0]) if trusted else None]
        origins += [registration.cls for registration in registrations]
        for origin in filter(None, origins):
            if cls := families.find_parametrized(origin, name):
                return cls
    pending = [
        registration.cls
        for registration in registrations
        if registration.covers_subclasses and registration.kind.flavor != REGISTERED
    ]
    # Search the newest first: a class that was redefined lingers until it is garbage collected.
    while pending:
        cls = pending.pop()
        if default_name(cls) == name:
            return cls
        pending.extend(type.__subclasses__(cls))
    return None


def _find_imported(name: str) -> type | None:
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in qualname.split(".", _MAX_NESTING):
        # Read the namespace directly, because a lazy module's `__getattr__` would import.
        if issubclass(type(found), ModuleType):
            found = ModuleType.__getattribute__(found, "__dict__").get(step)
        elif issubclass(type(found), type):
            found = vars(found).get(step)
        else:
            return None
    is_class = issubclass(type(found), type)
    return found if is_class and families.flavor_of(found) is not None else None
