"""Reading on after damage in a log."""

from __future__ import annotations

import warnings
from typing import Any

from treepack import _native
from treepack._io.stream_kinds import CHUNK
from treepack._io.stream_reader import Damage, FrameReader, claimed_size
from treepack._native import FRAME_ALIGNMENT, HEADER_SIZE, MAGIC, Frame
from treepack.errors import UnpackError


class RecoveringReader(FrameReader):
    __slots__ = ("_ahead", "_cut", "_offset")

    def __init__(self, file: Any, max_size: int | None) -> None:
        super().__init__(file, max_size)
        # Bytes that were taken from the stream and are yet to be read, and where they start in it.
        self._ahead, self._offset = bytearray(), 0
        # Why the stream has no more, if it is a compressed file that was cut.
        self._cut: str | None = None

    def next_frame(self) -> Frame | None:
        while isinstance(found := self._next(), Damage):
            start = self._offset
            self._ahead[:0] = found.data
            self._skip_damage()
            _warn(f"{self._offset - start:,} bytes from byte {start:,} on", found.cause)
        if found is not None:
            self._offset += found.size
        elif self._cut is not None:
            _warn(
                f"all from byte {self._offset:,} on",
                f"the stream is truncated or damaged: {self._cut}",
            )
        return found

    def _check(self, frame: Frame) -> Frame:
        if not frame.checksum:
            # Its structure is all that can show damage.
            _native.verify(frame)
        return frame.checked()

    def _fill(self, buffer: memoryview, filled: int) -> int:
        count = min(len(self._ahead), len(buffer) - filled)
        with memoryview(self._ahead) as ahead:
            buffer[filled : filled + count] = ahead[:count]
        del self._ahead[:count]
        return self._fill_from_stream(buffer, filled + count)

    def _fill_from_stream(self, buffer: memoryview, filled: int) -> int:
        return filled if self._cut else super()._fill(buffer, filled)

    def _cut_short(self, error: Exception) -> None:
        self._cut = str(error)

    def _peek(self) -> bytes:
        return bytes(self._ahead[: len(MAGIC)]) or super()._peek()

    def _has(self, size: int) -> bool:
        """Read on until `size` bytes are ahead, if the stream has so many."""
        while (lacking := size - len(self._ahead)) > 0:
            buffer = memoryview(bytearray(min(lacking, CHUNK)))
            if not (count := self._fill_from_stream(buffer, 0)):
                return False
            self._ahead += buffer[:count]
        return True

    def _drop(self, size: int) -> None:
        self._offset += min(size, len(self._ahead))
        del self._ahead[:size]

    def _skip_damage(self) -> None:
        """Drop bytes up to the next entry that has a checksum, or else all."""
        start = self._offset
        damaged_end = start + claimed_size(self._ahead[:HEADER_SIZE])
        self._drop(1)
        while True:
            found = self._ahead.find(MAGIC)
            if found >= 0:
                self._drop(found)
                if not (size := self._false_start(damaged_end - self._offset)):
                    return
                self._drop(size)
                continue
            self._drop(max(0, len(self._ahead) - len(MAGIC) + 1))
            # In steps that grow, so that a little damage in a pipe waits for few bytes.
            kept = len(self._ahead)
            self._has(kept + min(max(HEADER_SIZE, self._offset - start), CHUNK))
            if len(self._ahead) == kept:
                return self._drop(kept)

    def _false_start(self, damaged_size: int) -> int:
        """How many of the bytes ahead are no entry, though they start as a frame does.

        The first `damaged_size` of them may be the damaged frame's own, and its tree can hold
        frames as bytes. More of the tree follows such a frame, but another frame follows an entry.
        """
        frame = self._frame_at(0)
        if frame is None or not frame.checksum:
            return 1
        end = frame.size
        while end < damaged_size and self._has(end + 1):
            if self._ahead[end] != MAGIC[0]:
                return 0 if self._is_more_damage(end) else end
            if (frame := self._frame_at(end)) is None:
                break
            end += frame.size
        return 0

    def _is_more_damage(self, start: int) -> bool:
        """Whether there is a frame whose first byte has changed, or the zeros of a power cut."""
        self._has(start + FRAME_ALIGNMENT)
        following = self._ahead[start : start + FRAME_ALIGNMENT]
        return following[1:4] == MAGIC[1:] or not any(following)

    def _frame_at(self, start: int) -> Frame | None:
        """The frame at `start` of the bytes ahead, if it is whole and any checksum matches."""
        self._has(start + HEADER_SIZE)
        size = claimed_size(self._ahead[start : start + HEADER_SIZE])
        self._check_size(size)
        if not size or not self._has(start + size):
            return None
        data = self._ahead[start : start + size]
        try:
            return Frame(data).checked()
        except UnpackError:
            if Frame.is_too_new(data):
                raise
            return None


def _warn(what: str, cause: str) -> None:
    warnings.warn(f"treepack passed over {what}: {cause}", RuntimeWarning, stacklevel=4)
