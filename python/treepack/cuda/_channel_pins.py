"""Pinning the shared-memory blocks of a `Channel(pinned=True)`, and keeping them pinned for reuse.

CUDA pins physical pages, not addresses. A channel can give a block new pages, and CUDA would then
still copy to and from the old ones. So each block is checked for a stale pin before it is used.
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

# A registration that has not been used for this many messages is evicted when another is needed.
_EVICT_AFTER = 256


@dataclass
class _Registration:
    backing: Backing
    pin: Pin
    # The value of `_message_count` at its last use, or None while it is in use. A block has only
    # one holder, so no count of users is needed.
    last_used: int | None = None


# The key is the block's address.
_registrations: dict[int, _Registration] = {}
# The ids of the channels whose memory CUDA refused to pin.
_refused: set[int] = set()
_message_count = 0
# Guards the state above, so that no thread sees a registration that is only half released.
_lock = threading.RLock()


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _registrations.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def drop_stale_pin(handle: Any, backing: Backing) -> None:
    """Unpin the block if its pages have been replaced since it was pinned.

    The native module calls this for each large block that a pinned channel is about to write or has
    received. The first call also arranges to unpin the channel's blocks when `handle` is closed.
    """
    if handle._unpin is None:
        handle._unpin = weakref.finalize(handle, _unpin_channel, backing.channel)
        handle._unpin.atexit = False
    with _lock:
        known = _registrations.get(backing.address)
        if known is not None and not known.backing.is_current:
            _release(known)


@contextmanager
def registered(memory: object, backend: Backend) -> Iterator[bool]:
    """Pin `memory` if it is a block of a pinned channel. Yield false if it could not be pinned.

    The device of `backend` must be current.
    """
    backing = getattr(memory, "backing", None) if type(memory) is _native.Memory else None
    if backing is None:
        yield True
        return
    try:
        yield _ensure_pinned(backing, backend)
    finally:
        with _lock:
            if held := _registrations.get(backing.address):
                held.last_used = _message_count
                if CACHE.is_over_budget or not held.backing.is_current:
                    _release(held)


def release_where(is_unwanted: Callable[[_Registration], bool]) -> None:
    with _lock:
        for registration in list(_registrations.values()):
            if registration.last_used is not None and is_unwanted(registration):
                _release(registration)


def _unpin_channel(channel: int) -> None:
    _refused.discard(channel)
    release_where(lambda registration: registration.backing.channel == channel)


def _ensure_pinned(backing: Backing, backend: Backend) -> bool:
    global _message_count
    with _lock:
        _message_count += 1
        if held := _registrations.get(backing.address):
            held.last_used = None
            return True
        # Evict by age, not the least recently used. If a channel cycles through more blocks than
        # fit, LRU would evict each just before its next use, and pinning is slower than staging.
        oldest = _message_count - _EVICT_AFTER
        release_where(lambda other: (other.last_used or 0) < oldest or not other.backing.is_current)
        if backing.channel in _refused or not CACHE.charge(backing.size):
            return False
        pin = Pin(type(backend), backend.device, backing.address, backing.size)
        held = _registrations[backing.address] = _Registration(backing, pin)
        try:
            pin.acquire()
        except BaseException as error:
            _release(held)
            if not isinstance(error, RefusedError):
                raise
            _refused.add(backing.channel)
            warn_once("cannot pin a channel's memory, and copies more slowly without it", error)
            return False
        return True


def _release(registration: _Registration) -> None:
    """Unpin first and forget afterwards, so that a release that Ctrl-C interrupts is retried."""
    registration.pin.release()
    if _registrations.pop(registration.backing.address, None):
        CACHE.refund(registration.backing.size)
