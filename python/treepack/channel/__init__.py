"""A queue of trees between processes, in shared memory."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Self

from treepack import _native
from treepack.channel import _failures
from treepack.channel._calls import Receiving, Sending
from treepack.channel._handle import Handle, watch_workers

__all__ = ["Channel"]


class Channel(Handle, Sending, Receiving):
    """A queue for any number of processes and threads, whose arrays arrive without a copy.

    Pass it to a `Process` or a pool's task, or let unrelated processes open the same `path`.
    Iterating ends when `producers` blocks of `producer()` have ended, or on `shutdown()`.

    `put` waits while `capacity` bytes (64 MiB) are unread. `max_bytes` bounds all of the
    channel's memory, by default to half of the machine's or the cgroup's. With `pinned`, GPUs
    copy straight to and from that memory. `allow_pickle` is the default for `put` and `get`.
    A handle that arrives in a message unpickles only if that message was allowed to.
    """

    def __init__(
        self,
        *,
        producers: int | None = None,
        capacity: int | None = None,
        max_bytes: int | None = None,
        path: str | os.PathLike[str] | None = None,
        pinned: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        _native.check_options(allow_pickle=allow_pickle)
        self._open(path, capacity, max_bytes, producers, pinned)
        self._pickle_defaults = bool(allow_pickle), bool(allow_pickle)
        watch_workers()

    @property
    def _handle(self) -> Handle:  # type: ignore[override]
        return self

    @contextlib.contextmanager
    def producer(self) -> Iterator[Self]:
        """Count as one of the producers until the block ends.

        An exception that leaves the block also reaches the consumers, as `ProducerError`.
        """
        producer = self._begin_producing()
        try:
            yield self
        except BaseException as error:
            # Leave this generator's own frame out of the traceback.
            trace = error.__traceback__ and error.__traceback__.tb_next
            producer.end(_failures.describe(error, trace))
            raise
        producer.end(None)

    def check(self) -> None:
        """Raise the next failure of a producer or death of a consumer, even if messages are queued.

        Each is raised once in each thread, by this method or by `get`. The error's `pid` is the
        process that failed.
        """
        self._check()

    def empty(self) -> bool:
        """Whether no message is queued."""
        return self.qsize() == 0
