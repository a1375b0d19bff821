"""Reading frames from a stream. Each is read into new memory, and its checksum is checked."""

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

# Up to this size, the buffer for a frame is allocated on the word of its header. A larger buffer
# grows by _GROWTH_FACTOR as bytes arrive, so that a false header cannot cause a huge allocation.
_MAX_FIRST_ALLOCATION = 16 << 20
_GROWTH_FACTOR = 16


class Damage(NamedTuple):
    """Bytes that were read from the stream and are not a complete, valid frame."""

    cause: str
    data: memoryview


class FrameReader:
    """Reads frames one at a time, and never consumes a byte past the end of the current one."""

    __slots__ = ("_file", "_max_size", "_read_into")

    # Whether to walk a frame that has no checksum, so that damage to its structure is found early.
    _verifies_structure = False

    def __init__(self, file: Any, max_size: int | None) -> None:
        self._file, self._max_size = file, max_size
        self._read_into = getattr(file, "recv_into", None) or getattr(file, "readinto", None)

    def next_frame(self) -> Frame | None:
        """The next frame, or None if the stream ends between two frames."""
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
        data = self._read_rest(data, size)
        if len(data) < size:
            cause = f"the frame is truncated: the stream ends after {len(data)} of its {size} bytes"
            return Damage(cause, data)
        frame = check_frame(data, self._verifies_structure)
        # With no checksum, the only sign of a torn write is that the next frame starts inside this
        # one, and not after it.
        if (
            type(frame) is Frame
            and not frame.checksum
            and not MAGIC.startswith(self._peek())
            and _overlaps_next_frame(data)
        ):
            return Damage("the frame is torn: another was written over its end", data)
        return frame

    def _read_rest(self, data: memoryview, size: int) -> memoryview:
        """Copy `data` to new, aligned memory, and read on to `size` bytes or the stream's end."""
        self._check_size(size)
        # The steps are computed back from the final size, so that the last reallocation copies
        # only a small part of the frame.
        sizes = [size]
        while sizes[-1] > _MAX_FIRST_ALLOCATION:
            sizes.append(sizes[-1] // _GROWTH_FACTOR)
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
        """Read into `buffer[filled:]` until it is full or the stream ends. Return the new count."""
        read_into = self._read_into or self._read_and_copy
        while filled < len(buffer):
            try:
                count = read_into(buffer[filled : filled + CHUNK])
            except (EOFError, zlib.error) as error:
                self._on_decompression_error(error)
                break
            if count is None:
                raise BlockingIOError(errno.EAGAIN, "read needs a blocking stream")
            if count == 0:
                break
            filled += count
        return filled

    def _read_and_copy(self, buffer: memoryview) -> int | None:
        """Stands in for `readinto` on a stream that only has `read`."""
        data = self._file.read(len(buffer))
        if data is None:
            return None
        buffer[: len(data)] = data
        return len(data)

    def _on_decompression_error(self, error: Exception) -> None:
        """gzip, bz2 and lzma raise `EOFError` for a truncated file, which is not a clean end."""
        raise UnpackError(f"the stream is truncated or damaged: {error}") from error

    def _peek(self) -> bytes:
        """The next few bytes, left unread. Empty for a pipe or a socket, which could block."""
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


def check_frame(data: memoryview, verify_structure: bool) -> Frame | Damage:
    """Parse the frame in `data`, and check its checksum.

    A frame from a newer treepack raises `UnpackError`. It is intact, so it must not be skipped as
    damage.
    """
    try:
        frame = Frame(data)
        if verify_structure and not frame.checksum:
            _native.verify(frame)
        return frame.checked()
    except UnpackError as error:
        if Frame.is_too_new(data):
            raise
        return Damage(error.cause, data)


def claimed_size(header: bytes | bytearray | memoryview) -> int:
    """The frame size that `header` states, or 0 if it is not a valid header."""
    try:
        return Frame.measure(header)
    except UnpackError:
        return 0


def _overlaps_next_frame(data: memoryview) -> bool:
    """Whether another frame starts inside this one and ends after it."""
    # The other frame's magic number is whole, or is cut short by the end of the data.
    cut_short = (re.escape(MAGIC[:length]) + rb"\Z" for length in range(1, len(MAGIC)))
    for match in re.finditer(b"|".join([re.escape(MAGIC), *cut_short]), rest := data[1:]):
        inner = rest[match.start() :]
        if len(inner) < HEADER_SIZE or claimed_size(inner) > len(inner):
            return True
    return False
