"""The blocks of pinned channels, which this process registers with CUDA and keeps registered.

A registration is of pages, not of addresses. Once a block has been given new pages, CUDA would
still copy to and from the old ones, so each message's block is looked at before it is used.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from treepack import _native
from treepack._arrays.cuda import warn_once
from treepack.cuda._lane import Lane, RefusedError
from treepack.cuda._pinned import CACHE, Pin

if TYPE_CHECKING:
    from treepack._native import Backing

# One that this many messages have passed by makes way for another.
_FORGOTTEN_AFTER = 256


class _Registration(NamedTuple):
    backing: Backing
    pin: Pin
    last_used: int


# By address. One that is in use is not here: its block has a single holder.
_idle: dict[int, _Registration] = {}
_messages = 0
# Held until one that has been taken out is released, so that no thread meets it half gone.
_lock = threading.RLock()


def _forget() -> None:
    global _lock
    _lock = threading.RLock()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def meet(handle: Any, backing: Backing) -> None:
    """Called for each large block that a pinned channel is about to write or has received."""
    if handle._unpin is None:
        channel = backing.channel
        handle._unpin = weakref.finalize(
            handle, release_where, lambda it: it.backing.channel == channel
        )
        handle._unpin.atexit = False
    with _lock:
        known = _idle.get(backing.address)
        if known is not None and not known.backing.is_current:
            _release(_idle.pop(backing.address, None))


@contextmanager
def registered(memory: object, lane: Lane) -> Iterator[None]:
    """Pins `memory` if it is such a block and there is room. Enter it with `lane` current."""
    global _messages
    backing = getattr(memory, "backing", None) if type(memory) is _native.Memory else None
    if backing is None:
        yield
        return
    with _lock:
        _messages += 1
        held = _idle.pop(backing.address, None) or _register(backing, lane)
    try:
        yield
    finally:
        if held is not None and held.backing.is_current and not CACHE.is_overdrawn:
            _idle[backing.address] = held._replace(last_used=_messages)
        else:
            _release(held)


def release_where(is_unwanted: Callable[[_Registration], bool]) -> None:
    with _lock:
        for address, registration in _idle.copy().items():
            if is_unwanted(registration):
                _release(_idle.pop(address, None))


def _register(backing: Backing, lane: Lane) -> _Registration | None:
    # Not simply the least recent: if more blocks take turns than fit, each would go just before
    # its next use, and registering is slower than staging.
    oldest = _messages - _FORGOTTEN_AFTER
    release_where(lambda it: it.last_used < oldest or not it.backing.is_current)
    if not CACHE.claim(backing.size):
        return None
    pin = None
    try:
        pin = Pin(type(lane), lane.device, backing.address, backing.size)
    except RefusedError as error:
        warn_once("cannot pin a channel's memory, and copies more slowly without it", error)
        return None
    finally:
        if pin is None:
            CACHE.refund(backing.size)
    return _Registration(backing, pin, _messages)


def _release(registration: _Registration | None) -> None:
    if registration is not None:
        try:
            registration.pin.release()
        finally:
            CACHE.refund(registration.backing.size)
