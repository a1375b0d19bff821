"""Waiting for a channel in an event loop, with no thread.

The tasks that wait on one handle form a line, and only the first tries the channel. A try happens
whole within its task, just before that returns, so cancelling can neither lose nor repeat one.
"""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

from treepack import _native
from treepack.channel._handle import Handle

if TYPE_CHECKING:
    import asyncio

# No bell rings for a death, so every waiter looks again this often.
_TICK_SECONDS = 0.1
# A task that never has to wait lets the others run this often.
_TURN_SECONDS = 0.001


class _Line:
    """Not an `asyncio.Lock`, which searches its queue for each waiter that is cancelled."""

    def __init__(self) -> None:
        # Each is done once it is at the front, or has given up.
        self.turns: OrderedDict[asyncio.Future[None], None] = OrderedDict()

    def leave(self, turn: asyncio.Future[None]) -> None:
        del self.turns[turn]
        if self.turns:
            _wake(next(iter(self.turns)))


class _Sleepers:
    """Those of one event loop, which has one bell for all its channels."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self._bell = loop, _native.Bell()
        self._asleep: dict[asyncio.Future[None], _native.Attempt] = {}
        loop.add_reader(self._bell.fileno(), self._wake_rung)
        loop.call_later(_TICK_SECONDS, self._tick)
        self.is_listening = True

    async def sleep(self, attempt: _native.Attempt) -> None:
        woken = self.loop.create_future()
        attempt.ring_when_ready(self._bell)
        left = attempt.time_left()
        is_due = left is not None and left < _TICK_SECONDS
        timer = self.loop.call_later(left or 0, _wake, woken) if is_due else None
        self._asleep[woken] = attempt
        try:
            await woken
        finally:
            del self._asleep[woken]
            if timer is not None:
                timer.cancel()

    def _wake_rung(self) -> None:
        self._bell.quiet()
        for woken, attempt in self._asleep.items():
            if not attempt.is_yet_to_ring(self._bell):
                _wake(woken)

    def _tick(self) -> None:
        for woken in self._asleep:
            _wake(woken)
        if self._asleep:
            self.loop.call_later(_TICK_SECONDS, self._tick)
        else:
            self.is_listening = False
            self.loop.remove_reader(self._bell.fileno())
            del self._bell


def _wake(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        # By the identity of a handle, and by whether they send or receive.
        self.lines: dict[tuple[int, type], _Line] = {}
        self.sleepers: _Sleepers | None = None
        self.turn_ends = 0.0


_thread = _Thread()


async def finish(attempt: _native.Attempt, handle: Handle, timed_out: type[Exception]) -> Any:
    place = id(handle), timed_out
    is_in_turn = time.monotonic() < _thread.turn_ends
    is_tried = is_in_turn and place not in _thread.lines
    if is_tried and (result := attempt.run()) is not attempt:
        return result

    import asyncio

    if _thread.loop is not (loop := asyncio.get_running_loop()):
        # The tasks of a loop that has stopped, or of a fork's parent, hold nobody up.
        _thread.loop, _thread.lines, _thread.sleepers = loop, {}, None
    lines = _thread.lines
    line, turn = lines.get(place) or lines.setdefault(place, _Line()), loop.create_future()
    line.turns[turn] = None
    try:
        if len(line.turns) > 1:
            try:
                async with asyncio.timeout(attempt.time_left()):
                    await turn
            except TimeoutError:
                raise timed_out from None
        if not is_in_turn:
            await asyncio.sleep(0)
            _thread.turn_ends = time.monotonic() + _TURN_SECONDS
        return await _at_the_front(attempt, loop, is_tried)
    finally:
        line.leave(turn)
        if not line.turns:
            del lines[place]


async def _at_the_front(
    attempt: _native.Attempt, loop: asyncio.AbstractEventLoop, is_tried: bool
) -> Any:
    result = attempt if is_tried else attempt.run()
    while result is attempt:
        sleepers = _thread.sleepers
        if sleepers is None or not sleepers.is_listening:
            sleepers = _thread.sleepers = _Sleepers(loop)
        await sleepers.sleep(attempt)
        _thread.turn_ends = time.monotonic() + _TURN_SECONDS
        result = attempt.run()
    return result
