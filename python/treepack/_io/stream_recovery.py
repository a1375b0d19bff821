"""Reading a stream of frames past damage, for `iter_read(recover=True)`."""

from __future__ import annotations

import warnings
from typing import Any

from treepack._io.stream_kinds import CHUNK
from treepack._io.stream_reader import Damage, FrameReader, check_frame, claimed_size
from treepack._native import FRAME_ALIGNMENT, HEADER_SIZE, MAGIC, Frame


class RecoveringReader(FrameReader):
    """After damage, it warns and resumes at the next complete frame that has a checksum."""

    __slots__ = ("_decompression_error", "_lookahead", "_offset")

    _verifies_structure = True

    def __init__(self, file: Any, max_size: int | None) -> None:
        super().__init__(file, max_size)
        # Bytes that were taken from the stream and not yet consumed, and their offset in it.
        self._lookahead, self._offset = bytearray(), 0
        # Set once a compressed file turns out to be truncated. Nothing more is read from it.
        self._decompression_error: str | None = None

    def next_frame(self) -> Frame | None:
        while isinstance(found := self._next(), Damage):
            start = self._offset
            self._lookahead[:0] = found.data
            self._skip_damage()
            _warn(f"{self._offset - start:,} bytes from byte {start:,} on", found.cause)
        if found is not None:
            self._offset += found.size
        elif self._decompression_error is not None:
            _warn(
                f"all from byte {self._offset:,} on",
                f"the stream is truncated or damaged: {self._decompression_error}",
            )
        return found

    def _fill(self, buffer: memoryview, filled: int) -> int:
        count = min(len(self._lookahead), len(buffer) - filled)
        with memoryview(self._lookahead) as lookahead:
            buffer[filled : filled + count] = lookahead[:count]
        del self._lookahead[:count]
        return self._fill_from_stream(buffer, filled + count)

    def _fill_from_stream(self, buffer: memoryview, filled: int) -> int:
        return filled if self._decompression_error else super()._fill(buffer, filled)

    def _on_decompression_error(self, error: Exception) -> None:
        self._decompression_error = str(error)

    def _peek(self) -> bytes:
        return bytes(self._lookahead[: len(MAGIC)]) or super()._peek()

    def _look_ahead(self, size: int) -> bool:
        """Grow the lookahead buffer to `size` bytes. Return false if the stream ends first."""
        while (missing := size - len(self._lookahead)) > 0:
            buffer = memoryview(bytearray(min(missing, CHUNK)))
            if not (count := self._fill_from_stream(buffer, 0)):
                return False
            self._lookahead += buffer[:count]
        return True

    def _discard(self, size: int) -> None:
        self._offset += min(size, len(self._lookahead))
        del self._lookahead[:size]

    def _skip_damage(self) -> None:
        """Discard bytes up to the next frame that has a checksum, or to the end of the stream."""
        start = self._offset
        damaged_end = start + claimed_size(self._lookahead[:HEADER_SIZE])
        self._discard(1)
        while True:
            found = self._lookahead.find(MAGIC)
            if found >= 0:
                self._discard(found)
                if not (size := self._size_of_false_match(damaged_end - self._offset)):
                    return
                self._discard(size)
                continue
            # Keep the last few bytes, which may be the start of the magic number.
            self._discard(max(0, len(self._lookahead) - len(MAGIC) + 1))
            # Read more as the damage gets longer. A large read after a little damage would block on
            # a pipe, although the next frame has arrived.
            kept = len(self._lookahead)
            self._look_ahead(kept + min(max(HEADER_SIZE, self._offset - start), CHUNK))
            if len(self._lookahead) == kept:
                return self._discard(kept)

    def _size_of_false_match(self, damaged_size: int) -> int:
        """The lookahead starts with the magic number. Return 0 to resume here, or a size to skip.

        The next `damaged_size` bytes may still belong to the damaged frame, whose tree can hold
        whole frames as `bytes` values. What follows tells the two apart: such an embedded frame is
        followed by more of the tree, and a frame of the stream by another frame.
        """
        frame = self._frame_at(0)
        if frame is None or not frame.checksum:
            return 1
        end = frame.size
        while end < damaged_size and self._look_ahead(end + 1):
            if self._lookahead[end] != MAGIC[0]:
                return 0 if self._is_more_damage(end) else end
            if (frame := self._frame_at(end)) is None:
                break
            end += frame.size
        return 0

    def _is_more_damage(self, start: int) -> bool:
        """Whether `start` has a frame with a corrupt first byte, or the zeros of a power cut."""
        # The padding inside a frame is shorter than this.
        self._look_ahead(start + FRAME_ALIGNMENT)
        following = self._lookahead[start : start + FRAME_ALIGNMENT]
        return following[1:4] == MAGIC[1:] or not any(following)

    def _frame_at(self, start: int) -> Frame | None:
        """The frame at `start` in the lookahead, if it is complete and any checksum matches."""
        self._look_ahead(start + HEADER_SIZE)
        size = claimed_size(self._lookahead[start : start + HEADER_SIZE])
        self._check_size(size)
        if not size or not self._look_ahead(start + size):
            return None
        found = check_frame(memoryview(self._lookahead[start : start + size]), False)
        return None if isinstance(found, Damage) else found


def _warn(what: str, cause: str) -> None:
    warnings.warn(f"treepack passed over {what}: {cause}", RuntimeWarning, stacklevel=4)
