"""A queue of trees between processes, in shared memory."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, Unpack

from treepack import _native
from treepack._options import PackOptions, UnpackOptions
from treepack.channel._handle import Handle

__all__ = ["Channel"]


class Channel(Handle):
    """A queue for any number of processes and threads, whose arrays arrive without a copy.

    Pass it to a `Process` or a pool's task, or let unrelated processes open the same `path`.
    Iterating ends when `producers` blocks of `producer()` have ended, or on `shutdown()`.

    `put` waits while `capacity` bytes (64 MiB) are unread. `max_bytes` bounds all of the
    channel's memory, by default to half of the machine's or the cgroup's. With `pinned`, GPUs
    copy straight to and from that memory. `allow_pickle` is the default for `put` and `get`,
    and goes with the handle to other processes. Linux only.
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
        absolute = None if path is None else Path(path).absolute()
        try:
            self._open(absolute, capacity, max_bytes, producers, pinned)
        except OSError as error:
            if absolute is not None and error.errno is not None:
                error.filename = str(absolute)
            raise
        self._allow_pickle = bool(allow_pickle)

    @contextlib.contextmanager
    def producer(self) -> Iterator[Self]:
        """Count as one of the producers until the block ends.

        An exception that leaves the block also reaches the consumers, as `ProducerError`.
        """
        producer = self._begin_producing()
        try:
            yield self
        except BaseException as error:
            producer.end(_describe(error))
            raise
        producer.end(None)

    def put_nowait(self, tree: object, **options: Unpack[PackOptions]) -> None:
        """`put` without waiting for room."""
        self.put(tree, False, **options)

    def get_nowait(self, **options: Unpack[UnpackOptions]) -> Any:
        """`get` without waiting for a message."""
        return self.get(False, **options)

    def iter(self, **options: Unpack[UnpackOptions]) -> Iterator[Any]:
        """Iterate as `for tree in channel` does, with the options of `get`."""
        _native.check_options(**options)
        return _Messages(functools.partial(self.get, **options))

    def empty(self) -> bool:
        """Whether no message is queued."""
        return self.qsize() == 0


class _Messages(Iterator[Any]):
    """Not a generator, which would end at the first `ProducerError`."""

    def __init__(self, take: Callable[[], Any]) -> None:
        self._take = take

    def __next__(self) -> Any:
        try:
            return self._take()
        except EOFError:
            raise StopIteration from None


def _describe(error: BaseException) -> str:
    import traceback

    # The first frame is `producer` itself.
    frames = error.__traceback__ and error.__traceback__.tb_next
    lines = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    text = f"a producer (pid {os.getpid()}) raised {type(error).__name__}\n\n{lines}"
    return text.encode(errors="backslashreplace").decode()
