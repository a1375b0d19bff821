"""treepack's own objects in a tree. A handle is stored as where its sender has it open.

`kind_for_read` gives each decoder the `allow_pickle` of the call that unpacks. Nothing in a frame
can make a handle unpickle without it.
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

# In place of addresses, so that no two blanks are taken for one array.
_numbers = itertools.count(1)


def _describe_blanks(blanks: list[Blank]) -> list[Description]:
    return [(it, next(_numbers), it._shape, None, Style(0, it._dtype, NOWHERE)) for it in blanks]


def _origin(state: Any) -> OpenFile:
    pid, descriptor, inode = checked_tuple(state, "handle", int, int, tuple)
    return OpenFile(pid, descriptor, checked_tuple(inode, "handle", int, int))


def _encode_handle(handle: _handle.Handle) -> Any:
    identity, descriptor, path = handle._address()
    pickles, _ = handle._allow_pickle
    return identity, tuple(OpenFile.of(descriptor)), path and os.fspath(path), pickles


def _decode_handle(cls: type[_handle.Handle], state: Any, allow_pickle: bool) -> Any:
    identity, origin, path, pickles = checked_tuple(state, "handle", int, tuple, None, bool)
    handle = _handle._reopen(cls, identity, _origin(origin), None if path is None else Path(path))
    handle._allow_pickle = pickles, pickles and allow_pickle
    return handle


def _decode_broadcast(state: Any, allow_pickle: bool) -> Broadcast:
    topic = Broadcast.__new__(Broadcast)
    topic._handle = _decode_handle(_handle.Handle, state, allow_pickle)
    return topic


_SHARED = value_kind(
    "treepack.share",
    lambda shared: tuple(OpenFile.of(shared._descriptor)),
    lambda state, allow_pickle: _shared._reopen(_origin(state), allow_pickle),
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
        lambda it: _encode_handle(it._handle),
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
