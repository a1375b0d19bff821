"""Pinning the shared-memory blocks of a `Channel(pinned=True)`, and keeping them pinned for reuse.

CUDA pins physical pages, not addresses. A channel can give a block new pages, and CUDA would then
still copy to and from the old ones. So each block is checked for a stale pin before it is used.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from treepack._arrays.cuda import DriverError, warn_once
from treepack.cuda._pinned import CACHE, Pin

if TYPE_CHECKING:
    from treepack._native import Backing

# A registration that has not been used for this many messages is evicted when another is needed.
_EVICT_AFTER = 256


@dataclass
class Registration:
    backing: Backing
    pin: Pin
    # How many pipelines are copying to or from the block.
    users: int = 1
    # The value of `_message_count` at its last use.
    last_used: int = 0
    # Whether its channel was closed while it was in use.
    is_orphan: bool = False


# The key is the block's address.
_registrations: dict[int, Registration] = {}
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
            _unpin(known)


def acquire(backing: Backing, device: int) -> Registration | None:
    """Pin a channel's block, if it is not pinned yet. Returns None if it cannot be pinned."""
    global _message_count
    with _lock:
        _message_count += 1
        if held := _registrations.get(backing.address):
            held.users += 1
            return held
        # Evict by age, not the least recently used. If a channel cycles through more blocks than
        # fit, LRU would evict each just before its next use, and pinning is slower than staging.
        oldest = _message_count - _EVICT_AFTER
        unpin_where(lambda other: other.last_used < oldest or not other.backing.is_current)
        if backing.channel in _refused or not CACHE.charge(backing.size):
            return None
        pin = Pin(device, backing.address, backing.size)
        held = _registrations[backing.address] = Registration(backing, pin)
        try:
            pin.acquire()
        except BaseException as error:
            _unpin(held)
            if not isinstance(error, DriverError):
                raise
            _refused.add(backing.channel)
            warn_once("cannot pin a channel's memory, and copies more slowly without it", error)
            return None
        return held


def release(held: Registration) -> None:
    """Undo `acquire`, once the copies have ended. The block usually stays pinned."""
    with _lock:
        held.users, held.last_used = held.users - 1, _message_count
        is_unwanted = held.is_orphan or CACHE.is_over_budget or not held.backing.is_current
        if is_unwanted and not held.users:
            _unpin(held)


def unpin_where(is_unwanted: Callable[[Registration], bool]) -> None:
    """Unpin those of the blocks that no copy uses."""
    with _lock:
        for registration in list(_registrations.values()):
            if not registration.users and is_unwanted(registration):
                _unpin(registration)


def _unpin_channel(channel: int) -> None:
    _refused.discard(channel)
    with _lock:
        for registration in list(_registrations.values()):
            registration.is_orphan |= registration.backing.channel == channel
        unpin_where(lambda registration: registration.is_orphan)


def _unpin(registration: Registration) -> None:
    """Unpin first and forget afterwards, so that this is retried if Ctrl-C interrupts it."""
    registration.pin.release()
    if _registrations.pop(registration.backing.address, None):
        CACHE.refund(registration.backing.size)
