"""Opening a shard, or a file that `save` made from a list."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from treepack import _native
from treepack._io.frames import MappedFile
from treepack.codec import unpack, view
from treepack.codec._view import _SequenceView
from treepack.dataset._folder import naming, versioned
from treepack.dataset._survey import Entry
from treepack.errors import UnpackError

SHARD_VERSION = 1
# A head is far shorter.
_MAX_HEAD = 4096
# A smaller file is read into the heap, which needs no advice.
_MAPPED_FROM = 128 << 10
_GONE = "the shard has been removed or replaced since it was listed"


def open_shard(
    entry: Entry, *, at_random: bool = False, for_views: bool = False
) -> tuple[_native.Shard, int]:
    """The shard, and how many samples it has.

    A read notices if the file is cut short under it. Arrays that are views of the map cannot, and
    would silently turn to zeros, so a map `for_views` is not guarded.
    """
    with naming(entry.path):
        try:
            status = os.stat(entry.path)
            file = MappedFile(entry.path, guarded=not for_views)
        except FileNotFoundError:
            if entry.rows is None:
                raise
            raise UnpackError(_GONE) from None
        size = len(file.content)
        if entry.size not in (None, size):
            raise UnpackError(f"the shard has {size} bytes, and was written with {entry.size}")
        # Before any page is touched, or the first fault would read megabytes.
        if is_advised := at_random and size >= _MAPPED_FROM:
            _native.expect_random(file.content, True)
        first = next(file)
        tree = view(first)  # type: ignore[arg-type]
        if first.size == size and isinstance(tree, _SequenceView):
            offsets, rows = np.array([0, size], "<i8"), np.array([0, len(tree)], "<i8")
            trailers, stamp = None, (entry.path, status.st_ino, status.st_mtime_ns)
            # Nothing asks for the pages of so large a group ahead, so the kernel must.
            if is_advised:
                _native.expect_random(file.content, False)
        else:
            (offsets, rows, trailers), stamp = _read_index(file, first, entry), None
        if entry.rows not in (None, rows[-1]):
            raise UnpackError(f"the shard has {rows[-1]} samples, and had {entry.rows}")
        shard = _native.Shard(repr(entry.path), file.content, offsets, rows, trailers, stamp)
        if entry.fingerprint not in (None, shard.fingerprint):
            raise UnpackError(_GONE)
        return shard, int(rows[-1])


def _read_index(file: MappedFile, first: _native.Frame, entry: Entry) -> tuple[Any, Any, Any]:
    head = versioned(unpack(first), "shard", SHARD_VERSION) if first.size <= _MAX_HEAD else None
    if head is None or type(start := head.get("index")) is not int or start < first.size:
        raise UnpackError("it is neither a shard nor a file that save made from a list")
    if start >= len(file.content):
        raise UnpackError(f"the shard is truncated: it ends before its index, at byte {start}")
    _native.read_ahead(file.content[start:])
    file.offset = start
    match index := unpack(file.only_frame()):
        case {
            "name": str(name),
            "offsets": np.ndarray() as offsets,
            "rows": np.ndarray() as rows,
        } if all(it.dtype == "<i8" and it.ndim == 1 and len(it) for it in (offsets, rows)) and (
            offsets[0],
            offsets[-1],
        ) == (first.size, start):
            if entry.size is not None and name != os.path.basename(entry.path):
                raise UnpackError(f"the shard was written as {name!r}")
            trailers = index.get("trailers")
            if trailers is None or (type(trailers) is np.ndarray and trailers.dtype == "<u4"):
                return offsets, rows, trailers
    raise UnpackError("its index is damaged")


def verify(entry: Entry, advance: Callable[[int], object] = int) -> bool:
    """Check all of a shard, and say whether every group has a checksum."""
    shard, is_protected = open_shard(entry)[0], True
    for size, has_checksum in map(shard.verify, range(shard.groups)):
        is_protected &= has_checksum
        advance(size)
    return is_protected
