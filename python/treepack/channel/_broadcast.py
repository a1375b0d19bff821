"""One copy of each tree, for every subscriber."""

from __future__ import annotations

import contextlib
import operator
import os
import sys
from queue import Empty, Full
from typing import Any, NoReturn, Self, Unpack

from treepack import _native
from treepack._options import PackOptions, UnpackOptions, with_options_of
from treepack.channel import _awaiting, _launching
from treepack.channel._handle import Handle, Wrapper


class Broadcast(Wrapper):
    """Sends each tree to every subscription, in one copy that they all read in place.

    It reaches other processes as a `Channel` does, and takes the same `capacity`, `max_bytes`,
    `path` and `allow_pickle`. The first `put` waits for `subscribers` subscriptions. Linux only.
    """

    def __init__(
        self,
        *,
        subscribers: int | None = None,
        capacity: int | None = None,
        max_bytes: int | None = None,
        path: str | os.PathLike[str] | None = None,
        allow_pickle: bool = False,
    ) -> None:
        _native.check_options(allow_pickle=allow_pickle)
        if sys.platform == "linux" and subscribers is not None:
            limit = _native.MAX_MEMBERS - 1  # The sender is a member too.
            if operator.index(subscribers) > limit:
                raise ValueError(f"subscribers can be at most {limit}, not {subscribers}")
        self._handle = Handle()
        self._handle._open(
            path, capacity, max_bytes, None, is_broadcast=True, subscribers=subscribers
        )
        self._handle._allow_pickle = bool(allow_pickle), bool(allow_pickle)
        _launching.watch_forks()

    @with_options_of(_native.pack)
    def put(
        self,
        tree: object,
        block: bool = True,
        timeout: float | None = None,
        **options: Unpack[PackOptions],
    ) -> None:
        """As `Channel.put`. It waits while the slowest subscription is `capacity` bytes behind."""
        self._handle.put(tree, block, timeout, **options)

    async def aput(
        self, tree: object, timeout: float | None = None, **options: Unpack[PackOptions]
    ) -> None:
        """`put`, for asyncio. If it is cancelled, nothing has been sent."""
        attempt = _native.Attempt.to_send(self._handle, tree, timeout, options)
        await _awaiting.finish(attempt, self._handle, Full)

    def reserve(
        self, tree: object, block: bool = True, timeout: float | None = None
    ) -> contextlib.AbstractContextManager[Any]:
        """As `Channel.reserve`."""
        return _native.Reservation(self._handle, tree, block, timeout)

    def subscribe(self, *, latest: bool = False) -> Subscription:
        """A subscription to every later message, in order.

        With `latest`, it gets the newest message that it has not seen, even one from before it
        subscribed, and never holds the sender back.
        """
        return Subscription(self._handle, bool(latest))

    def shutdown(self) -> None:
        """End the stream for every process. What was sent can still be received."""
        self._handle.shutdown()


class Subscription(Wrapper):
    """One reader of a `Broadcast`, in the process that subscribed. Nobody else sees its writes."""

    # What `pack` advises when it refuses one of these.
    _treepack_hint = "send the Broadcast, and subscribe there"

    def __init__(self, topic: Handle, latest: bool) -> None:
        self._handle = Handle()
        self._handle._subscribe(topic, latest)

    def get(
        self, block: bool = True, timeout: float | None = None, **options: Unpack[UnpackOptions]
    ) -> Any:
        """As `Channel.get`."""
        return self._handle.get(block, timeout, **options)

    def get_nowait(self, **options: Unpack[UnpackOptions]) -> Any:
        """`get` without waiting for a message."""
        return self._handle.get(False, **options)

    async def aget(self, timeout: float | None = None, **options: Unpack[UnpackOptions]) -> Any:
        """`get`, for asyncio. If it is cancelled, nothing has been taken."""
        attempt = _native.Attempt.to_receive(self._handle, timeout, options)
        return await _awaiting.finish(attempt, self._handle, Empty)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._handle)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await self.aget()
        except EOFError:
            raise StopAsyncIteration from None

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a subscription stays in its process: send the Broadcast, and subscribe there"
        )
