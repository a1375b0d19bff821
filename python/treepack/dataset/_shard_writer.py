"""Writing one shard: a head, groups of samples and an index, each of which is a frame."""

from __future__ import annotations

import array
import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from treepack._io import atomic
from treepack._io.stream_writer import writer
from treepack.codec import pack
from treepack.dataset._folder import exists, temporary_name
from treepack.dataset._shards import SHARD_VERSION

# A function that writes one group's frame through the callback that it is given, and returns the
# frame's size.
WriteGroup = Callable[[Callable[[memoryview], None]], int]


class Totals(NamedTuple):
    """A shard's running totals, at the end of one of its groups or at the end of the file."""

    size: int
    rows: int
    # How many of the samples that went through the writer's buffer are on disk, in this shard and
    # earlier ones. A large sample bypasses the buffer, and is not counted here.
    buffered_rows: int
    # The group's last four bytes, which are its checksum if it has one.
    trailer: int = 0


_FIELD_COUNT = len(Totals._fields)


class ShardWriter:
    """A shard that is being written. It gets its final name once it is complete and synced.

    A call that Ctrl-C interrupts can be repeated: a group counts as written only once its totals
    have been appended, and until then the next group overwrites it.
    """

    def __init__(self, path: str, buffered_rows: int) -> None:
        folder, self._name = os.path.split(path)
        self.path, self._temp_path = path, os.path.join(folder, temporary_name(self._name))
        self._file: atomic.WritebackFile | None = None
        # The fields of one `Totals` after another. As objects they would take megabytes.
        self._totals = array.array("q", Totals(len(_head(0)), 0, buffered_rows))

    @property
    def totals(self) -> Totals:
        return Totals._make(self._totals[-_FIELD_COUNT:])

    def _open(self) -> atomic.WritebackFile:
        """Not part of `__init__`, where a Ctrl-C would leave the file open with no owner."""
        if self._file is None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._temp_path)
            self._file = atomic.create_temporary(self._temp_path, 0o666)
        return self._file

    def add(self, write: WriteGroup, rows: int, buffered_rows: int) -> None:
        file, before, last_bytes = self._open(), self.totals, b""
        write_bytes = writer(file)

        def write_chunk(data: memoryview) -> None:
            nonlocal last_bytes
            write_bytes(data)
            last_bytes = (last_bytes + data[-4:])[-4:]

        file.seek(before.size)
        size = before.size + write(write_chunk)
        rows, buffered_rows = before.rows + rows, before.buffered_rows + buffered_rows
        self._totals.extend(Totals(size, rows, buffered_rows, int.from_bytes(last_bytes, "little")))

    def finish(self) -> Totals:
        offsets, rows, _, trailers = (
            np.array(self._totals, "<i8").reshape(-1, _FIELD_COUNT).T.copy()
        )
        fields = {"offsets": offsets, "rows": rows, "trailers": trailers[1:].astype("<u4")}
        index = pack({"name": self._name, **fields}, checksum=True)
        if not (file := self._open()).closed:
            write_bytes = writer(file)
            file.seek(self.totals.size)
            write_bytes(memoryview(index))
            file.truncate()
            file.seek(0)
            write_bytes(memoryview(_head(self.totals.size)))
            with contextlib.suppress(FileExistsError):
                atomic.sync_and_link(file, self._temp_path)
            file.close()
        if not exists(self.path):
            atomic.once_free(os.replace, self._temp_path, self.path)
        return self.totals._replace(size=self.totals.size + len(index))

    def discard(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
        with contextlib.suppress(OSError):
            os.unlink(self._temp_path)


def _head(index_offset: int) -> bytes:
    """The shard's first frame. Padding makes its length the same for any index offset."""
    return pack({"shard": SHARD_VERSION, "index": index_offset}, checksum=True)
