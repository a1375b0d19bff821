"""treepack's own objects in a tree. A handle is stored as where its sender has it open."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from treepack._kinds import pieces
from treepack._kinds.kind import ARRAY, Kind, later_kind, parts
from treepack.channel import Channel, _blank, _handle, _shared
from treepack.channel._broadcast import Broadcast
from treepack.channel._system import OpenFile


def _origin(state: Any) -> OpenFile:
    pid, descriptor, inode = parts(state, "handle", int, int, tuple)
    return OpenFile(pid, descriptor, parts(inode, "handle", int, int))


def _encode_handle(handle: _handle.Handle) -> Any:
    identity, descriptor, path = handle._address()
    return identity, tuple(OpenFile.of(descriptor)), path and os.fspath(path), handle._allow_pickle


def _decode_handle(cls: type[_handle.Handle], state: Any) -> Any:
    identity, origin, path, allow_pickle = parts(state, "handle", int, tuple, None, bool)
    handle = _handle._reopen(cls, identity, _origin(origin), None if path is None else Path(path))
    handle._allow_pickle = allow_pickle
    return handle


def _decode_broadcast(state: Any) -> Broadcast:
    topic = Broadcast.__new__(Broadcast)
    topic._handle = _decode_handle(_handle.Handle, state)
    return topic


_SHARED = later_kind(
    "treepack.share",
    lambda shared: tuple(OpenFile.of(shared._descriptor)),
    lambda state: _shared._reopen(_origin(state)),
)
KINDS: dict[type, Kind] = {
    **pieces.KINDS,
    _blank.Blank: Kind(ARRAY, "blank", _blank.describe),
    Channel: later_kind(
        "treepack.Channel", _encode_handle, lambda it: _decode_handle(Channel, it), shared=True
    ),
    Broadcast: later_kind(
        "treepack.Broadcast", lambda it: _encode_handle(it._handle), _decode_broadcast, shared=True
    ),
    _shared.Shared: _SHARED,
    _shared._SharedMapping: _SHARED,
}
