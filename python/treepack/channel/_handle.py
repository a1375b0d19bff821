"""A handle on a pool of shared blocks, and how it travels to other processes."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from treepack import _native
from treepack._options import checked_integer
from treepack.channel import _failures, _launching, _python_internals, _system
from treepack.errors import TreepackError

DEFAULT_CAPACITY = 64 << 20
_LARGEST = 1 << 62


class Handle(_native.Endpoint):
    """The base of `Channel`, and the part of a `Broadcast`, subscription or pool that is shared."""

    # The CUDA layer sets this to a function that unregisters the channel's pinned blocks.
    _unpin: Callable[[], object] | None = None

    def _open(
        self,
        path: str | os.PathLike[str] | None,
        capacity: int | None,
        max_bytes: int | None,
        producers: int | None,
        pinned: bool = False,
        *,
        is_broadcast: bool = False,
        subscribers: int | None = None,
    ) -> None:
        settings = (
            _positive("capacity", capacity),
            _positive("max_bytes", max_bytes),
            _positive("producers", producers),
            bool(pinned),
        )
        broadcast = is_broadcast, _positive("subscribers", subscribers)
        absolute = None if path is None else Path(path).absolute()
        _failures.watch_exit()
        try:
            self._create(
                absolute, settings, broadcast, (DEFAULT_CAPACITY, _system.memory_limit() // 2)
            )
        except OSError as error:
            if absolute is not None and error.errno is not None:
                error.filename = str(absolute)
            raise

    def close(self) -> None:
        """Detach this handle. Other handles, and arrays already received, stay valid."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is not None and _failures.is_failure(error):
            self._close(_failures.describe(error, trace), False)
        else:
            self._close(None, sys.exception() is not None)
        if self._unpin is not None:
            self._unpin()

    def __reduce__(self) -> tuple[Any, ...]:
        channel_id, descriptor, path = self._address()
        origin = _system.OpenFile.of(descriptor)
        opener: Callable[..., Handle] = _reopen
        arguments: tuple[Any, ...] = type(self), channel_id, origin, path
        if _python_internals.spawning_popen() is not None:
            invitation = _launching.invite(self)
            descriptors = [invitation.fileno()] if invitation else []
            # On Linux an invitation is a descriptor of the channel's file, and serves for both.
            if not invitation or _native.BACKEND != "linux":
                descriptors.append(descriptor)
            passed = [_system.passed_at_launch(descriptor) for descriptor in descriptors]
            opener, arguments = _arrive, (*arguments, passed, invitation and invitation.serial)
        return _unpickle_in_same_treepack_version, (opener, arguments, self._pickle_defaults)


class Wrapper:
    """A base for classes that own a `Handle`, and expose only some of its methods."""

    _handle: Handle

    def close(self) -> None:
        """Detach this handle. Other handles, and arrays already received, stay valid."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._handle.__exit__(kind, error, trace)


def _positive(name: str, value: int | None) -> int | None:
    return None if value is None else min(checked_integer(name, value, 1), _LARGEST)


def watch_workers() -> None:
    """Install the hooks by which channels learn of new workers and of their exceptions."""
    _launching.watch_launches()
    _failures.watch_exceptions()


def _unpickle_in_same_treepack_version(
    opener: Callable[..., Handle], arguments: tuple[Any, ...], pickle_defaults: tuple[bool, bool]
) -> Handle:
    """A treepack that lacks this function shows its name in the error, so the name explains."""
    handle = opener(*arguments)
    handle._pickle_defaults = pickle_defaults
    return handle


def _arrive(
    cls: type[Handle],
    channel_id: int,
    origin: _system.OpenFile,
    path: Path | None,
    passed: list[_system.Passed],
    invitation_serial: int | None,
) -> Handle:
    """Open a handle in a newly spawned process, through the descriptors that it inherited.

    The first of those may be an invitation, and the last is the channel's file.
    """
    claimed = [descriptor.claim() for descriptor in passed]
    try:
        if claimed[0] is None:
            return _reopen(cls, channel_id, origin, path)
        handle = _new_handle(cls)
        _attach(handle, channel_id, claimed[-1], origin, path)
        handle._accept_invitation(invitation_serial)
    except FileExistsError as other_version:
        raise TreepackError(str(other_version)) from None
    finally:
        claimed.clear()
    return handle


def _attach(
    handle: Handle,
    channel_id: int,
    segment: _native.Segment | None,
    origin: _system.OpenFile,
    path: Path | None,
) -> None:
    try:
        handle._attach(channel_id, segment, path)
    except TreepackError:
        if segment is not None:
            raise
        # This process does not have the channel open yet.
        handle._attach(channel_id, origin.fetch(path), path)


def _reopen(
    cls: type[Handle], channel_id: int, origin: _system.OpenFile, path: Path | None
) -> Handle:
    """Open a handle that came in a message or a task, through the sender's file or the `path`.

    If that fails, the handle raises when it is first used. Raising here, during unpickling, would
    kill a pool's worker and hang the pool.
    """
    handle = _new_handle(cls)
    try:
        _attach(handle, channel_id, None, origin, path)
        if origin.pid != os.getpid():
            handle._accept_invitation(None)
    except FileExistsError as other_version:
        handle._mark_unreachable(str(other_version))
    except (OSError, TreepackError) as error:
        handle._mark_unreachable(origin.explain("channel", error))
    return handle


def _new_handle(cls: type[Handle]) -> Handle:
    _failures.watch_exit()
    watch_workers()
    return cls.__new__(cls)
