"""treepack's exception classes."""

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
    """The base class of treepack's errors."""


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
    """The data is not a frame, is truncated, damaged or too new, or names an unknown type."""


class BufferTooSmallError(TreepackError, ValueError):
    """The frame takes `needed` bytes, and the buffer has fewer. Nothing was written."""

    def __init__(self, needed: int, available: int) -> None:
        super().__init__(needed, available)
        self.needed = needed

    def __str__(self) -> str:
        return "the frame needs {} bytes and the buffer has {}".format(*self.args)


class ProducerError(TreepackError):
    """A channel's producer failed with an exception. The message includes its traceback."""

    pid: int | None = None
    """The producer's process ID."""


class PeerDiedError(TreepackError):
    """A process at the other end of a channel ended without finishing."""

    pid: int | None = None
    """The ID of the process that died, if it is known."""
