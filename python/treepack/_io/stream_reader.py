"""Reading a stream's frames, each into memory of its own, and checking them."""

from __future__ import annotations

import errno
import io
import re
import zlib
from typing import Any, NamedTuple

from treepack import _native
from treepack._io.stream_kinds import CHUNK, is_seekable
from treepack._native import HEADER_SIZE, MAGIC, Frame
from treepack.errors import UnpackError

# A header is believed up to this length. Past it, the buffer grows by _GROWTH as bytes arrive.
_BELIEVED = 16 << 20
_GROWTH = 16


class Damage(NamedTuple):
    """Bytes that were read, and are no whole and sound frame."""

    cause: str
    data: memoryview


class FrameReader:
    __slots__ = ("_file", "_max_size", "_read_into")

    def __init__(self, file: Any, max_size: int | None) -> None:
        self._file, self._max_size = file, max_size
        self._read_into = getattr(file, "recv_into", None) or getattr(file, "readinto", None)

    def next_frame(self) -> Frame | None:
        """None at a clean end."""
        found = self._next()
        if isinstance(found, Damage):
            hint = "iter_read(file, recover=True) goes on at the next frame that has a checksum"
            raise UnpackError(f"{found.cause}; {hint}")
        return found

    def _next(self) -> Frame | Damage | None:
        data = memoryview(bytearray(HEADER_SIZE))
        if not (data := data[: self._fill(data, 0)]):
            return None
        try:
            size = Frame.measure(data)
        except UnpackError as error:
            return Damage(error.cause, data)
        data = self._extend(data, size)
        if len(data) < size:
            cause = f"the frame is truncated: the stream ends after {len(data)} of its {size} bytes"
            return Damage(cause, data)
        try:
            frame = self._check(Frame(data))
        except UnpackError as error:
            if Frame.is_too_new(data):
                raise
            return Damage(error.cause, data)
        if not frame.checksum and not MAGIC.startswith(self._peek()) and _runs_into_a_frame(data):
            return Damage("the frame is torn: another was written over its end", data)
        return frame

    def _check(self, frame: Frame) -> Frame:
        return frame.checked()

    def _extend(self, data: memoryview, size: int) -> memoryview:
        """`data` and what follows it, in writable and aligned memory of its own."""
        self._check_size(size)
        # Counted down from the size, so that the last move copies a small part of the frame.
        sizes = [size]
        while sizes[-1] > _BELIEVED:
            sizes.append(sizes[-1] // _GROWTH)
        for size in reversed(sizes):
            grown = memoryview(_native.allocate(size))
            grown[: len(data)] = data
            data, filled = grown, self._fill(grown, len(data))
            if filled < size:
                return data[:filled]
        return data

    def _check_size(self, size: int) -> None:
        if self._max_size is not None and size > self._max_size:
            raise UnpackError(f"the frame is {size} bytes long, over max_size={self._max_size}")

    def _fill(self, buffer: memoryview, filled: int) -> int:
        """Read on until `buffer` is full or the stream ends, and return how much it then holds."""
        read_into = self._read_into or self._copy_into
        while filled < len(buffer):
            try:
                count = read_into(buffer[filled : filled + CHUNK])
            except (EOFError, zlib.error) as error:
                self._cut_short(error)
                break
            if count is None:
                raise BlockingIOError(errno.EAGAIN, "read needs a blocking stream")
            if count == 0:
                break
            filled += count
        return filled

    def _copy_into(self, buffer: memoryview) -> int | None:
        data = self._file.read(len(buffer))
        if data is None:
            return None
        buffer[: len(data)] = data
        return len(data)

    def _cut_short(self, error: Exception) -> None:
        """From gzip, bz2 or lzma, this means a bad file. It must not pass for a clean end."""
        raise UnpackError(f"the stream is truncated or damaged: {error}") from error

    def _peek(self) -> bytes:
        """The next few bytes of a stored file. Any other stream could make the reader wait."""
        if not is_seekable(self._file):
            return b""
        if hasattr(self._file, "peek"):
            try:
                return bytes(self._file.peek(1)[: len(MAGIC)])
            except (EOFError, zlib.error):
                return b""
        following: bytes = self._file.read(len(MAGIC))
        self._file.seek(-len(following), io.SEEK_CUR)
        return following


def claimed_size(header: bytes | bytearray | memoryview) -> int:
    """The size of the frame that starts with `header`, or 0 if none does."""
    try:
        return Frame.measure(header)
    except UnpackError:
        return 0


def _runs_into_a_frame(data: memoryview) -> bool:
    """Whether another frame starts inside this one and ends after it."""
    for match in re.finditer(rb"\x89(?:TPK|(?:TP?)?\Z)", rest := data[1:]):
        inner = rest[match.start() :]
        if len(inner) < HEADER_SIZE or claimed_size(inner) > len(inner):
            return True
    return False
