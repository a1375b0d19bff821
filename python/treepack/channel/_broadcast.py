"""A channel that delivers each tree to every subscriber, from one copy in shared memory."""

from __future__ import annotations

import os
from typing import Any, NoReturn, Self, Unpack

from treepack import _native
from treepack._options import PackOptions, Tree, UnpackOptions, checked_integer, with_options_of
from treepack.channel._calls import Receiving, Sending
from treepack.channel._handle import Handle, Wrapper, watch_workers


class Broadcast(Wrapper, Sending):
    """Sends each tree to every subscription, in one copy that they all read in place.

    It reaches other processes as a `Channel` does, and takes the same `capacity`, `max_bytes`,
    `path` and `allow_pickle`. The first `put` waits for `subscribers` subscriptions.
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
        if subscribers is not None:
            # The sender takes one of the slots.
            checked_integer("subscribers", subscribers, 1, _native.MAX_PEERS - 1)
        self._handle = Handle()
        self._handle._open(
            path, capacity, max_bytes, None, is_broadcast=True, subscribers=subscribers
        )
        self._handle._pickle_defaults = bool(allow_pickle), bool(allow_pickle)
        watch_workers()

    @with_options_of(_native.pack)
    def put(
        self,
        tree: object,
        block: bool = True,
        timeout: float | None = None,
        **options: Unpack[PackOptions],
    ) -> None:
        """Pack `tree` into shared memory for every subscription. It is copied when this returns.

        Waits while the slowest in-order subscription is `capacity` bytes behind, and raises
        `queue.Full` on a timeout. The other errors and options are those of `Channel.put`.
        """
        self._handle.put(tree, block, timeout, **options)

    def subscribe(self, *, latest: bool = False) -> Subscription:
        """Return a subscription that receives every later message, in order.

        With `latest`, it receives only the newest message that it has not seen, even one that was
        sent before it subscribed, and the sender never waits for it.
        """
        return Subscription(self._handle, bool(latest))

    def shutdown(self) -> None:
        """End the stream for every process. What was sent can still be received."""
        self._handle.shutdown()


class Subscription(Wrapper, Receiving):
    """One reader of a `Broadcast`, made by `subscribe`. It works only in the process that made it.

    The arrays that it receives are writable, and no other subscription sees the writes.
    """

    # What `pack` advises when it refuses one of these.
    _treepack_hint = "send the Broadcast, and subscribe there"

    def __init__(self, broadcast: Handle, latest: bool) -> None:
        self._handle = Handle()
        self._handle._subscribe(broadcast, latest)

    @with_options_of(_native.unpack, trusted=True)
    def get(
        self,
        block: bool = True,
        timeout: float | None = None,
        **options: Unpack[UnpackOptions[Tree]],
    ) -> Tree:
        """Receive this subscription's next message.

        Waits for one, and raises `queue.Empty` on a timeout. Raises `ProducerError` or
        `PeerDiedError` once for each sender that fails, and `EOFError` at the end of the stream.
        The other options are those of `unpack`.
        """
        return self._handle.get(block, timeout, **options)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._handle)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a subscription stays in its process: send the Broadcast, and subscribe there"
        )
