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
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from treepack import _native
from treepack._arrays.cuda import warn_once
from treepack.cuda._backend import Backend, RefusedError
from treepack.cuda._pinned import CACHE, Pin

if TYPE_CHECKING:
    from treepack._native import Backing

# One that this many messages have passed by makes way for another.
_FORGOTTEN_AFTER = 256


@dataclass
class _Registration:
    backing: Backing
    pin: Pin
    # None while it is in use, which only the one holder of its block can do.
    last_used: int | None = None


# By address.
_registrations: dict[int, _Registration] = {}
# The channels whose memory CUDA would not pin.
_refused: set[int] = set()
_messages = 0
# So that no thread meets a registration that is half gone.
_lock = threading.RLock()


def _forget() -> None:
    global _lock
    _lock = threading.RLock()
    _registrations.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def meet(handle: Any, backing: Backing) -> None:
    """Called for each large block that a pinned channel is about to write or has received."""
    if handle._unpin is None:
        handle._unpin = weakref.finalize(handle, _leave, backing.channel)
        handle._unpin.atexit = False
    with _lock:
        known = _registrations.get(backing.address)
        if known is not None and not known.backing.is_current:
            _release(known)


@contextmanager
def registered(memory: object, backend: Backend) -> Iterator[bool]:
    """Pins `memory` if it is such a block. Gives false for one that must be staged.

    Enter it with `backend` current.
    """
    backing = getattr(memory, "backing", None) if type(memory) is _native.Memory else None
    if backing is None:
        yield True
        return
    try:
        yield _hold(backing, backend)
    finally:
        with _lock:
            if held := _registrations.get(backing.address):
                held.last_used = _messages
                if CACHE.is_overdrawn or not held.backing.is_current:
                    _release(held)


def release_where(is_unwanted: Callable[[_Registration], bool]) -> None:
    with _lock:
        for registration in list(_registrations.values()):
            if registration.last_used is not None and is_unwanted(registration):
                _release(registration)


def _leave(channel: int) -> None:
    _refused.discard(channel)
    release_where(lambda it: it.backing.channel == channel)


def _hold(backing: Backing, backend: Backend) -> bool:
    global _messages
    with _lock:
        _messages += 1
        if held := _registrations.get(backing.address):
            held.last_used = None
            return True
        # Not simply the least recent: if more blocks take turns than fit, each would go just before
        # its next use, and registering is slower than staging.
        oldest = _messages - _FORGOTTEN_AFTER
        release_where(lambda it: (it.last_used or 0) < oldest or not it.backing.is_current)
        if backing.channel in _refused or not CACHE.claim(backing.size):
            return False
        pin = Pin(type(backend), backend.device, backing.address, backing.size)
        held = _registrations[backing.address] = _Registration(backing, pin)
        try:
            pin.take()
        except BaseException as error:
            _release(held)
            if not isinstance(error, RefusedError):
                raise
            _refused.add(backing.channel)
            warn_once("cannot pin a channel's memory, and copies more slowly without it", error)
            return False
        return True


def _release(registration: _Registration) -> None:
    """It stays known until CUDA has let go, so that one that is interrupted is done again."""
    registration.pin.release()
    if _registrations.pop(registration.backing.address, None):
        CACHE.refund(registration.backing.size)
