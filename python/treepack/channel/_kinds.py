"""How channel handles and blanks are stored in a frame.

A handle is stored as the process and descriptor through which its sender has it open. Each decoder
is given the `allow_pickle` of the call that unpacks, so nothing in a frame can make a handle
unpickle without the receiver's consent.
"""

from __future__ import annotations

import itertools
import os
from functools import partial
from pathlib import Path
from typing import Any

from treepack._arrays.library import Description, Style
from treepack._native import NOWHERE, Blank
from treepack._types.kind import (
    ARRAY,
    Kind,
    ReadOptions,
    checked_tuple,
    quote,
    value_kind,
    with_join_argument,
)
from treepack.channel import Channel, _handle, _shared
from treepack.channel._broadcast import Broadcast
from treepack.channel._system import OpenFile
from treepack.errors import UnpackError

# A blank has no address. Each gets a unique number instead, so that none is deduplicated.
_numbers = itertools.count(1)


def _describe_blanks(blanks: list[Blank]) -> list[Description]:
    return [
        (blank, next(_numbers), blank._shape, None, Style(0, blank._dtype, NOWHERE))
        for blank in blanks
    ]


def _origin(state: Any) -> OpenFile:
    pid, descriptor, inode = checked_tuple(state, "handle", int, int, tuple)
    return OpenFile(pid, descriptor, checked_tuple(inode, "handle", int, int))


def _encode_handle(handle: _handle.Handle) -> Any:
    channel_id, descriptor, path = handle._address()
    pickles, _ = handle._pickle_defaults
    return channel_id, tuple(OpenFile.of(descriptor)), path and os.fspath(path), pickles


def _decode_handle(cls: type[_handle.Handle], state: Any, allow_pickle: bool) -> Any:
    channel_id, origin, path, pickles = checked_tuple(state, "handle", int, tuple, None, bool)
    handle = _handle._reopen(cls, channel_id, _origin(origin), None if path is None else Path(path))
    handle._pickle_defaults = pickles, pickles and allow_pickle
    return handle


def _decode_broadcast(state: Any, allow_pickle: bool) -> Broadcast:
    broadcast = Broadcast.__new__(Broadcast)
    broadcast._handle = _decode_handle(_handle.Handle, state, allow_pickle)
    return broadcast


_SHARED = value_kind(
    "treepack.share",
    lambda shared: tuple(OpenFile.of(shared._descriptor)),
    lambda state, allow_pickle: _shared._reopen(_origin(state), None, allow_pickle),
    feature="more types",
)
KINDS: dict[type, Kind] = {
    Blank: Kind(ARRAY, "blank", _describe_blanks),
    Channel: value_kind(
        "treepack.Channel",
        _encode_handle,
        partial(_decode_handle, Channel),
        feature="more types",
        shared=True,
    ),
    Broadcast: value_kind(
        "treepack.Broadcast",
        lambda broadcast: _encode_handle(broadcast._handle),
        _decode_broadcast,
        feature="more types",
        shared=True,
    ),
    _shared.Shared: _SHARED,
    _shared._SharedMapping: _SHARED,
}


def kind_for_read(kind: Kind, options: ReadOptions) -> Kind:
    if not (options.trusted or options.allow_pickle):
        raise UnpackError(
            f"the frame holds a {quote(kind.name)}, which opens another process's memory: "
            "pass trusted=True if you trust the frame"
        )
    # The receiver of a handle decides whether the handle may unpickle.
    return with_join_argument(kind, options.allow_pickle)
