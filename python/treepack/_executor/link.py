"""The connection between the manager and one worker.

The two sides take turns, so the manager never blocks on a send. A message is one packet, which
arrives whole or not at all. It holds a small frame or the size of a large one, and then one byte of
flags. A large frame is in the worker's slot of shared memory. The receiver copies every array out,
so the slot can be reused.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import socket
import sys
import weakref
from typing import Any

from treepack import _native, codec
from treepack._arrays.library import BETWEEN_PROCESSES
from treepack._arrays.lookup import may_use_cuda
from treepack._executor.memory import Slot

# The flags in a message's last byte.
FAILED = 1  # The frame holds an exception.
IN_SLOT = 2  # The frame is in the slot, and the packet has only its size.
_FROM_DEVICE = 4  # The frame may hold arrays that were on a GPU.
TINY = 8  # The task was so quick that batching would pay.
CONTINUES = 16  # The worker goes on to the next task of its batch.
_BATCH = 32  # The packet holds a list of messages instead of a frame.
# Two messages without a frame: a worker sends `STARTED` first, and the manager sends `STOP` last.
STARTED, STOP = b"\x40", b"\x80"

# These two limits make sure that a batch fits in one packet.
MAX_BATCH_TASKS, MAX_BATCHED_FRAME = 24, 1 << 10
_MAX_PACKET = 32 << 10
# A slot keeps up to this much memory for the next frame, because allocating new pages costs several
# times as much as copying into them.
KEPT_BYTES = 32 << 20

_closed_in_forks: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Link:
    def __init__(self, connection: socket.socket, slot: Slot) -> None:
        self.socket, self.slot = connection, slot

    def pack(self, plan: _native.Plan, flags: int = 0) -> bytes:
        """Write a planned frame and return its message. It must be our turn to use the slot."""
        # An empty device array leaves no hole in a plan, but still belongs on its device.
        if plan.has_holes or may_use_cuda():
            flags |= _FROM_DEVICE
        if (size := plan.size) < _MAX_PACKET:
            parts: list[Any] = []
            plan.write_to(parts.append, size)
            return b"%b%c" % (parts[0], flags)
        self.slot.allocate(size)
        plan.write_into(self.slot.view(size))
        if size > KEPT_BYTES:
            self.slot.unmap()
        return b"%d%c" % (size, flags | IN_SLOT)

    def unpack(self, message: bytes) -> Any:
        flags = message[-1]
        device = "source" if flags & _FROM_DEVICE else "cpu"
        if not flags & IN_SLOT:
            return _native.unpack(message, copy=True, allow_pickle=True, device=device)
        size = int(message[:-1])
        try:
            return _native.unpack(self.slot.view(size), copy=True, allow_pickle=True, device=device)
        finally:
            if size > KEPT_BYTES:
                self.slot.free()

    def peek(self, message: bytes, index: int) -> Any:
        """One item of a tree that failed to unpack, or None if that cannot be read either."""
        with contextlib.suppress(Exception):
            is_large = message[-1] & IN_SLOT
            return codec.view(self.slot.view(int(message[:-1])) if is_large else message)[index]

    def send(self, message: bytes) -> None:
        self.socket.send(message, socket.MSG_NOSIGNAL)

    def receive(self, flags: int = 0) -> bytes:
        """Empty once the other end is closed."""
        return self.socket.recv(_MAX_PACKET, flags)


def plan_of(tree: Any) -> _native.Plan:
    # Set the flag only while planning: a task or a callback may pack something for a file.
    token = BETWEEN_PROCESSES.set(True)
    try:
        return _native.Plan(tree, allow_pickle=True)
    finally:
        BETWEEN_PROCESSES.reset(token)


def join_batch(messages: list[bytes]) -> bytes:
    return messages[0] if len(messages) == 1 else b"%b%c" % (marshal.dumps(messages), _BATCH)


def split_batch(message: bytes) -> list[bytes]:
    return marshal.loads(message) if message[-1] == _BATCH else [message]


def with_flags(message: bytes, flags: int) -> bytes:
    return b"%b%c" % (message[:-1], message[-1] | flags)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Return this process's end, and the end on which a new process calls `keep_from_children`."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    keep_from_children(ours)
    return ours, theirs


def keep_from_children(connection: socket.socket) -> None:
    """Stop children from inheriting `connection`, so that it closes when this process ends."""
    connection.settimeout(None)
    connection.set_inheritable(False)
    _closed_in_forks.add(connection)


def _close_inherited() -> None:
    for connection in list(_closed_in_forks):
        with contextlib.suppress(OSError):
            connection.close()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_close_inherited)
