"""One shard: a head, groups of samples and an index, each of which is a frame."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from treepack import _native
from treepack.codec import pack, unpack, view
from treepack.codec._frames import MappedFile
from treepack.codec._view import _SequenceView
from treepack.dataset._folder import VERSION, Entry, naming, versioned
from treepack.errors import UnpackError
from treepack.files import _replacing
from treepack.streams import _writer

# A head is far shorter.
_MAX_HEAD = 4096
# A smaller file is read into the heap, which needs no advice.
_MAPPED_FROM = 128 << 10


class Draft:
    """A shard that is being written. It takes its name once it is whole and on the disk."""

    def __init__(self, path: str) -> None:
        folder, self._name = os.path.split(path)
        self._path, self._draft = path, os.path.join(folder, f".{self._name}.tmp")
        self._file = _replacing._create(self._draft, 0o666)
        self._put = _writer(self._file)
        self._offsets, self._rows = [len(_head(0))], [0]

    @property
    def size(self) -> int:
        return self._offsets[-1]

    def add(self, write: Callable[[Callable[[memoryview], None]], int], rows: int) -> None:
        """`write` passes a group's frame to its argument, and returns the frame's size."""
        if len(self._rows) == 1:
            self._put(memoryview(_head(0)))
        self._offsets.append(self._offsets[-1] + write(self._put))
        self._rows.append(self._rows[-1] + rows)

    def finish(self) -> tuple[int, int]:
        """Returns how many samples and bytes it has."""
        offsets, rows = np.array(self._offsets, "<i8"), np.array(self._rows, "<i8")
        index = pack({"name": self._name, "offsets": offsets, "rows": rows}, checksum=True)
        self._put(memoryview(index))
        self._file.seek(0)
        self._put(memoryview(_head(self.size)))
        with self._file:
            _replacing._settle(self._file, self._draft)
        os.replace(self._draft, self._path)
        return self._rows[-1], self.size + len(index)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(OSError):
            os.unlink(self._draft)


def _head(index: int) -> bytes:
    """Its length is the same for any offset, since frames are padded."""
    return pack({"shard": VERSION, "index": index}, checksum=True)


def open_shard(entry: Entry, *, at_random: bool = False) -> tuple[_native.Shard, int]:
    """The shard, or a file that `save` made from a list, and how many samples it has."""
    with naming(entry.path):
        try:
            file = MappedFile(entry.path)
        except FileNotFoundError:
            if entry.rows is None:
                raise
            raise UnpackError(
                "the shard has been removed or replaced since it was listed"
            ) from None
        size = len(file.content)
        if entry.size not in (None, size):
            raise UnpackError(f"the shard has {size} bytes, and was written with {entry.size}")
        # Before any page is touched, or the first fault would read megabytes.
        if at_random and size >= _MAPPED_FROM:
            _native.expect_random(file.content)
        first = next(file)
        tree = view(first)  # type: ignore[arg-type]
        if first.size == size and isinstance(tree, _SequenceView):
            offsets, rows = np.array([0, size], "<i8"), np.array([0, len(tree)], "<i8")
            # Nothing asks for the pages of so large a group ahead, so the kernel must.
            file = MappedFile(entry.path) if at_random else file
        else:
            offsets, rows = _read_index(file, first, entry)
        if entry.rows not in (None, rows[-1]):
            raise UnpackError(f"the shard has {rows[-1]} samples, and had {entry.rows}")
        return _native.Shard(repr(entry.path), file.content, offsets, rows), int(rows[-1])


def _read_index(file: MappedFile, first: _native.Frame, entry: Entry) -> tuple[Any, Any]:
    head = versioned(unpack(first), "shard") if first.size <= _MAX_HEAD else None
    if head is None or type(start := head.get("index")) is not int or start < first.size:
        raise UnpackError("it is neither a shard nor a file that save made from a list")
    if start >= len(file.content):
        raise UnpackError(f"the shard is truncated: it ends before its index, at byte {start}")
    _native.read_ahead(file.content[start:])
    file.offset = start
    match unpack(file.only_frame()):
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
            return offsets, rows
    raise UnpackError("its index is damaged")


def verify(entry: Entry, advance: Callable[[int], object] = int) -> bool:
    """Check all of a shard, and say whether every group has a checksum."""
    shard, is_protected = open_shard(entry)[0], True
    for size, has_checksum in map(shard.verify, range(shard.groups)):
        is_protected &= has_checksum
        advance(size)
    return is_protected
