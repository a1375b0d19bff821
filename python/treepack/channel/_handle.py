"""A handle on a pool of shared blocks, and how it travels to other processes."""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from treepack import _native
from treepack.channel import _exiting, _launching, _system, _tasks
from treepack.errors import TreepackError

if TYPE_CHECKING:
    from treepack._native import Endpoint
else:
    # It is compiled only for Linux.
    Endpoint = getattr(_native, "Endpoint", object)

DEFAULT_CAPACITY = 64 << 20
_LARGEST = 1 << 62


class Handle(Endpoint):
    # Set by the CUDA layer, to give up the blocks that it has registered.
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
        _system.require_linux("Broadcast" if is_broadcast else type(self).__name__)
        settings = (
            _positive("capacity", capacity),
            _positive("max_bytes", max_bytes),
            _positive("producers", producers),
            bool(pinned),
        )
        topic = is_broadcast, _positive("subscribers", subscribers)
        absolute = None if path is None else Path(path).absolute()
        _install_hooks()
        try:
            self._create(absolute, settings, topic, (DEFAULT_CAPACITY, _system.memory_limit() // 2))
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
        self, kind: object, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        if error is not None and _exiting.is_failure(error):
            self._close(_exiting.describe(error, frames), False)
        else:
            self._close(None, sys.exception() is not None)
        if self._unpin is not None:
            self._unpin()

    def __reduce__(self) -> tuple[Any, ...]:
        identity, descriptor, path = self._address()
        origin = _system.OpenFile.of(descriptor)
        state = (None, {"_allow_pickle": self._allow_pickle}) if any(self._allow_pickle) else None
        if (popen := _system.launching()) is None:
            return _reopen, (type(self), identity, origin, path), state
        invitation = _launching.invite(self, popen)
        passed = _system.passed_at_launch(invitation.fileno())
        return _arrive, (type(self), identity, origin, path, passed, invitation.serial), state


class Wrapper:
    """What has a handle, and offers only some of its calls."""

    _handle: Handle

    def close(self) -> None:
        """Detach. Others go on, and arrays already received stay valid."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        self._handle.__exit__(kind, error, frames)


def _positive(name: str, value: int | None) -> int | None:
    if value is None:
        return None
    if operator.index(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return min(operator.index(value), _LARGEST)


def _arrive(
    cls: type[Handle],
    identity: int,
    origin: _system.OpenFile,
    path: Path | None,
    passed: _system.Passed,
    serial: int,
) -> Handle:
    if (descriptor := passed.claim()) is None:
        return _reopen(cls, identity, origin, path)
    _install_hooks()
    _launching.watch_forks()
    handle = cls.__new__(cls)
    try:
        handle._attach(identity, descriptor, path)
        handle._arrive_invited(serial)
    finally:
        os.close(descriptor)
    return handle


def _reopen(
    cls: type[Handle], identity: int, origin: _system.OpenFile, path: Path | None
) -> Handle:
    _install_hooks()
    _launching.watch_forks()
    handle = cls.__new__(cls)
    try:
        try:
            handle._attach(identity, None, None)
        except TreepackError:
            descriptor = origin.locate(path)
            try:
                handle._attach(identity, descriptor, path)
            finally:
                os.close(descriptor)
        if origin.pid != os.getpid():
            handle._arrive_invited(None)
    except (OSError, TreepackError) as error:
        handle._give_up(origin.explain("channel", error))
    return handle


def _install_hooks() -> None:
    _exiting.install_hooks()
    _launching.install_hooks()
    _tasks.install_hooks()
    _tasks.watch_pools()
