"""Everything that treepack raises on its own account."""

from __future__ import annotations

from typing import Any

__all__ = [
    "BufferTooSmallError",
    "PackError",
    "PeerDiedError",
    "ProducerError",
    "TreepackError",
    "UnpackError",
]


class TreepackError(Exception):
    """The base of treepack's errors."""


class _TreeError(TreepackError):
    """An error with a cause and, if it is about one value, the path to that value."""

    def __init__(self, cause: str, path: str | None = None) -> None:
        super().__init__(cause if path is None else f"{path}: {cause}")
        self.cause = cause
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause, self.path), self.__dict__


class PackError(_TreeError, TypeError):
    """The tree holds something that would not come back exactly."""


class UnpackError(_TreeError, ValueError):
    """The frame is foreign, truncated, damaged or too new, or names a type not known here."""


class BufferTooSmallError(TreepackError, ValueError):
    """The frame takes `needed` bytes, and the buffer has fewer. Nothing was written."""

    def __init__(self, needed: int, available: int) -> None:
        super().__init__(needed, available)
        self.needed = needed

    def __str__(self) -> str:
        return "the frame needs {} bytes and the buffer has {}".format(*self.args)


class ProducerError(TreepackError):
    """An exception left a channel's `producer()` block. The message holds its traceback."""

    # The producer's process.
    pid: int | None = None


class PeerDiedError(TreepackError):
    """A process at the other end of a channel ended without finishing."""

    # That process, if it is known which one it was.
    pid: int | None = None
