"""Invitations, by which a channel knows of a worker from before that worker runs.

`multiprocessing` has no hook around a launch. So the invitations are left among the locals of its
`Popen._launch`, and are settled when that call returns.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from treepack import _native
from treepack.channel import _records
from treepack.errors import TreepackError

# How far to look for handles among what a forked worker is given.
_MOST_LEVELS, _MOST_ITEMS, _MOST_OBJECTS = 6, 1000, 4000
_LOCAL = "_treepack_launch"


class _Launch:
    """While the parent holds an invitation, its child seems alive."""

    def __init__(self, popen: Any) -> None:
        self.popen = weakref.ref(popen)
        self.invited: list[tuple[_native.Endpoint, _native.Invitation]] = []
        _launches.add(self)

    def __del__(self) -> None:
        for _, invitation in self.invited:
            invitation.settle(getattr(self.popen(), "pid", None))


_launches: weakref.WeakSet[_Launch] = weakref.WeakSet()


def invite(handle: _native.Endpoint, popen: Any) -> _native.Invitation:
    """For the process that `popen` is launching on this thread."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and _launcher(frame) is not popen:
        frame = frame.f_back
    home = vars(popen) if frame is None else frame.f_locals
    if _LOCAL not in home:
        home[_LOCAL] = _Launch(popen)
    invitation = handle._invite()
    home[_LOCAL].invited.append((handle, invitation))
    return invitation


def _launcher(frame: FrameType | None) -> Any:
    is_launch = frame is not None and frame.f_code.co_name == "_launch"
    return frame.f_locals.get("self") if frame and is_launch else None


@functools.cache
def install_hooks() -> None:
    os.register_at_fork(after_in_child=_accept_invitations)


@functools.cache
def watch_forks() -> None:
    """A forked worker inherits every handle. From now on, those meant for it are told apart."""
    os.register_at_fork(before=_invite_forked_worker)


def _invite_forked_worker() -> None:
    caller = sys._getframe().f_back
    popen = _launcher(caller)
    if caller and popen and (process := caller.f_locals.get("process_obj")) is not None:
        for handle in handles_in([*vars(process).values(), type(process).run]):
            # It is closed, or has no room for the worker, which then finds that out.
            with contextlib.suppress(ValueError, OSError, TreepackError):
                invite(handle, popen)


def _accept_invitations() -> None:
    popen = _launcher(sys._getframe().f_back)
    for launch in list(_launches):
        invited, launch.invited = launch.invited, []
        # The others are those of the parent's other threads.
        for handle, invitation in invited if popen and launch.popen() is popen else ():
            with contextlib.suppress(ValueError, OSError, TreepackError):
                handle._arrive_invited(invitation.serial)


def handles_in(roots: list[Any]) -> list[_native.Endpoint]:
    """Those that `roots` hold, and those that a function among them names."""
    pending, handles = deque((root, 1, True) for root in roots), []
    # The objects are kept, so that their identities are not reused.
    seen: dict[int, Any] = {}
    while pending and len(seen) < _MOST_OBJECTS:
        value, level, is_given = pending.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(type(value), _native.Endpoint):
            handles.append(value)
        elif type(value) is FunctionType:
            for named, is_helper in _named_by(value) if is_given else ():
                pending.append((named, level if is_helper else level + 1, is_helper))
        elif level < _MOST_LEVELS:
            # Another thread may change it, and a field may be a property that raises.
            with contextlib.suppress(Exception):
                parts = list(itertools.islice(_parts(value), _MOST_ITEMS))
                pending.extend((part, level + 1, is_given) for part in parts)
    return handles


def _named_by(function: FunctionType) -> Iterator[tuple[Any, bool]]:
    """Each value, and whether it is a helper: a function of its module, or of its closure."""
    enclosed = _enclosed_by(function)
    # Comprehensions and inner functions have code of their own.
    codes = [function.__code__]
    for code in codes:
        codes.extend(it for it in code.co_consts if type(it) is CodeType)
    named = [function.__globals__.get(name) for code in codes for name in code.co_names]
    wrapped = {it for it in enclosed if type(it) is FunctionType}
    for value in function.__defaults__, function.__kwdefaults__, *named, *enclosed:
        is_function = type(value) is FunctionType
        yield value, is_function and (value in wrapped or value.__module__ == function.__module__)


def _enclosed_by(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        # It may be empty.
        with contextlib.suppress(ValueError):
            values.append(cell.cell_contents)
    return values


def _parts(value: Any) -> Iterable[Any]:
    """What would go along with `value` if it were pickled, as far as that is plain to see."""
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
    # None, its attributes, or those and its slots.
    state = value.__getstate__()
    groups = state if type(state) is tuple else [state]
    return [part for group in groups if group for part in group.values()]
