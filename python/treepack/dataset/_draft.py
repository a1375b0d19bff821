"""Writing one shard: a head, groups of samples and an index, each of which is a frame."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from treepack._io import atomic
from treepack._io.stream_writer import writer
from treepack.codec import pack
from treepack.dataset._folder import draft_name, exists
from treepack.dataset._shards import SHARD_VERSION

# It passes a group's frame to its argument, and returns the frame's size.
WriteGroup = Callable[[Callable[[memoryview], None]], int]


class Totals(NamedTuple):
    """What a shard has, up to the end of one of its groups or of its index."""

    size: int
    rows: int
    # How many samples of the writer's buffer are stored, in this shard and those before it.
    buffered_rows: int
    # The last four bytes so far: the checksum of a group that has one.
    trailer: int = 0


class Draft:
    """A shard that is being written. It takes its name once it is whole and on the disk.

    A call that is interrupted can be made again: a group counts only once its totals are appended.
    """

    def __init__(self, path: str, buffered_rows: int) -> None:
        folder, self._name = os.path.split(path)
        self.path, self._draft = path, os.path.join(folder, draft_name(self._name))
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._draft)
        self._file = atomic._create(self._draft, 0o666)
        self._put = writer(self._file)
        self._totals = [Totals(len(_head(0)), 0, buffered_rows)]

    @property
    def totals(self) -> Totals:
        return self._totals[-1]

    def add(self, write: WriteGroup, rows: int, buffered_rows: int) -> None:
        before, ending = self.totals, b""

        def put(data: memoryview) -> None:
            nonlocal ending
            self._put(data)
            ending = (ending + data[-4:])[-4:]

        self._file.seek(before.size)
        size = before.size + write(put)
        rows, buffered_rows = before.rows + rows, before.buffered_rows + buffered_rows
        self._totals.append(Totals(size, rows, buffered_rows, int.from_bytes(ending, "little")))

    def finish(self) -> Totals:
        offsets, rows, _, trailers = np.array(self._totals, "<i8").T.copy()
        fields = {"offsets": offsets, "rows": rows, "trailers": trailers[1:].astype("<u4")}
        index = pack({"name": self._name, **fields}, checksum=True)
        if not self._file.closed:
            self._file.seek(self.totals.size)
            self._put(memoryview(index))
            self._file.truncate()
            self._file.seek(0)
            self._put(memoryview(_head(self.totals.size)))
            with contextlib.suppress(FileExistsError):
                atomic._settle(self._file, self._draft)
            self._file.close()
        if not exists(self.path):
            os.replace(self._draft, self.path)
        return self.totals._replace(size=self.totals.size + len(index))

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(OSError):
            os.unlink(self._draft)


def _head(index: int) -> bytes:
    """Its length is the same for any offset, since frames are padded."""
    return pack({"shard": SHARD_VERSION, "index": index}, checksum=True)
