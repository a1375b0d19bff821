"""Finding the channel handles that a forked worker or a pool's task has been given.

A forked worker inherits every handle, and nothing is pickled. So the only way to tell which were
meant for it is to search its target and its arguments.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from treepack import _native
from treepack.channel import _records

# Limits on the search: the depth, the items read from one container, and the objects in all.
_MAX_DEPTH, _MAX_ITEMS, _MAX_OBJECTS = 6, 1000, 4000


def handles_in(roots: list[Any]) -> list[_native.Endpoint]:
    """The handles that `roots` contain, and those that the functions among them refer to.

    The search follows a function into its helpers (see `_named_by`), but not into any other
    function that it refers to.
    """
    pending, handles = deque((root, 1, True) for root in roots), []
    # Keep the objects alive, so that their `id`s are not reused during the search.
    seen: dict[int, Any] = {}
    while pending and len(seen) < _MAX_OBJECTS:
        value, depth, may_search_code = pending.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(type(value), _native.Endpoint):
            handles.append(value)
        elif type(value) is FunctionType:
            for named, is_helper in _named_by(value) if may_search_code else ():
                pending.append((named, depth if is_helper else depth + 1, is_helper))
        elif depth < _MAX_DEPTH:
            # Another thread may change the container, and a field may be a property that raises.
            with contextlib.suppress(Exception):
                parts = list(itertools.islice(_parts(value), _MAX_ITEMS))
                pending.extend((part, depth + 1, may_search_code) for part in parts)
    return handles


def _named_by(function: FunctionType) -> Iterator[tuple[Any, bool]]:
    """Each global, default and closure value that `function` refers to, and whether it is a helper.

    A helper is a function of the same module, or one in the closure, as a decorator's original is.
    """
    enclosed = _enclosed_by(function)
    # Comprehensions and inner functions have code of their own.
    codes = [function.__code__]
    for code in codes:
        codes.extend(const for const in code.co_consts if type(const) is CodeType)
    named = [function.__globals__.get(name) for code in codes for name in code.co_names]
    wrapped = {value for value in enclosed if type(value) is FunctionType}
    for value in function.__defaults__, function.__kwdefaults__, *named, *enclosed:
        is_function = type(value) is FunctionType
        yield value, is_function and (value in wrapped or value.__module__ == function.__module__)


def _enclosed_by(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        # A cell is empty until its variable is assigned.
        with contextlib.suppress(ValueError):
            values.append(cell.cell_contents)
    return values


def _parts(value: Any) -> Iterable[Any]:
    """The objects that pickling `value` would include, unless it has pickling hooks of its own."""
    cls: Any = type(value)
    if issubclass(cls, dict):
        return dict.values(value)
    if issubclass(cls, list):
        return list.__iter__(value)
    if issubclass(cls, tuple):
        return tuple.__iter__(value)
    if cls is functools.partial:
        return value.func, value.args, value.keywords
    if cls is MethodType:
        return value.__func__, value.__self__
    if cls is BuiltinMethodType:
        return (value.__self__,)
    if issubclass(cls, type | ModuleType):
        return ()
    if fields := _records.contents(value):
        return fields
    hooks = "__getstate__", "__reduce__", "__reduce_ex__"
    if any(getattr(cls, name) is not getattr(object, name) for name in hooks):
        return ()
    # The default state is None, a dict of attributes, or a pair of that and a dict of slots.
    state = value.__getstate__()
    groups = state if type(state) is tuple else [state]
    return [part for group in groups if group for part in group.values()]
