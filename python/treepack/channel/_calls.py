"""The forms of `put` and `get` that channels and broadcasts have in common."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import AsyncIterator, Coroutine, Iterator
from queue import Empty, Full
from typing import Any, Self, Unpack

from treepack import _native
from treepack._options import PackOptions, Tree, UnpackOptions, checked_integer, with_options_of
from treepack.channel import _awaiting
from treepack.channel._handle import Handle


class Sending:
    """A base for classes that send through a `_handle`."""

    _handle: Handle

    @with_options_of(_native.pack)
    def put_nowait(self, tree: object, **options: Unpack[PackOptions]) -> None:
        """`put` without waiting. Raises `queue.Full` if there is no room."""
        self._handle.put(tree, False, **options)

    @with_options_of(_native.pack)
    async def aput(
        self, tree: object, timeout: float | None = None, **options: Unpack[PackOptions]
    ) -> None:
        """`put`, for asyncio. If it is cancelled, nothing has been sent."""
        handle = self._handle
        attempt = _native.Attempt.to_send(handle, tree, timeout, options)
        await _awaiting.finish(attempt, handle, Full)

    def reserve(
        self, tree: object, block: bool = True, timeout: float | None = None
    ) -> contextlib.AbstractContextManager[Any]:
        """Write a message in place: `with channel.reserve(tree) as message:`.

        `message` is `tree` in shared memory, with a writable array for each `Blank`. It is sent
        when the block ends, unless an exception ends it. Entering waits as `put` does. Replacing an
        item, instead of writing into it, raises `ValueError` and sends nothing.
        """
        return _native.Reservation(self._handle, tree, block, timeout)


class Receiving:
    """A base for classes that receive through a `_handle`."""

    _handle: Handle

    @with_options_of(_native.unpack, trusted=True)
    def get_nowait(self, **options: Unpack[UnpackOptions[Tree]]) -> Tree:
        """`get` without waiting. Raises `queue.Empty` if no message is ready."""
        return self._handle.get(False, **options)

    @with_options_of(_native.unpack, trusted=True)
    def get_many(
        self, limit: int, timeout: float | None = None, **options: Unpack[UnpackOptions[Tree]]
    ) -> list[Tree]:
        """Wait for one message as `get` does, and return those that are ready, at most `limit`.

        An error after the first message ends the list, and the next call raises it.
        """
        limit, handle = _checked_limit(limit), self._handle
        return handle._add_ready(handle.get(True, timeout, **options), limit, options)

    @with_options_of(_native.unpack, trusted=True)
    def iter(self, **options: Unpack[UnpackOptions[Tree]]) -> Messages[Tree]:
        """Iterate in a `for` or an `async for` loop, with the options of `unpack`."""
        _native.check_options(**options)
        return Messages(self, options)

    @with_options_of(_native.unpack, trusted=True)
    async def aget(
        self, timeout: float | None = None, **options: Unpack[UnpackOptions[Tree]]
    ) -> Tree:
        """`get`, for asyncio. If it is cancelled, nothing has been taken."""
        handle = self._handle
        attempt = _native.Attempt.to_receive(handle, timeout, options)
        tree: Tree = await _awaiting.finish(attempt, handle, Empty)
        return tree

    @with_options_of(_native.unpack, trusted=True)
    async def aget_many(
        self, limit: int, timeout: float | None = None, **options: Unpack[UnpackOptions[Tree]]
    ) -> list[Tree]:
        """`get_many`, for asyncio. If it is cancelled, nothing has been taken."""
        limit = _checked_limit(limit)
        return self._handle._add_ready(await self.aget(timeout, **options), limit, options)

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Coroutine[Any, Any, Any]:
        return _next_message(self, {})


def _checked_limit(limit: int) -> int:
    return min(checked_integer("limit", limit, 1), sys.maxsize)


async def _next_message(source: Receiving, options: UnpackOptions[Tree]) -> Tree:
    try:
        return await source.aget(**options)
    except EOFError:
        raise StopAsyncIteration from None


class Messages(Iterator[Tree], AsyncIterator[Tree]):
    """An iterator that can go on after a `ProducerError`, which would end a generator."""

    def __init__(self, source: Receiving, options: UnpackOptions[Tree]) -> None:
        self._source, self._options = source, options

    def __next__(self) -> Tree:
        try:
            return self._source._handle.get(**self._options)
        except EOFError:
            raise StopIteration from None

    def __anext__(self) -> Coroutine[Any, Any, Tree]:
        return _next_message(self._source, self._options)
