"""Packing that does not wait for the device."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from typing import Any, Unpack

from treepack import _native
from treepack._options import PackOptions, with_options_of
from treepack.cuda._download import Download


@with_options_of(_native.pack)
def pack_async(tree: Any, **options: Unpack[PackOptions]) -> Future[bytes]:
    """Like `pack`, but return once the device's copies are queued; a thread finishes the frame.

    Host leaves are copied before this returns. Device leaves may be dropped at once, and later work
    on `stream` may overwrite them. It waits for the device only if the staging budget runs out.
    """
    job = _Job(_native.Plan(tree, **options), options.get("stream"))
    future: Future[bytes] = Future()
    # Queued copies cannot be called off, so neither can the future.
    future.set_running_or_notify_cancel()
    try:
        threading.Thread(target=job.finish, args=(future,), name="treepack-pack-async").start()
    except RuntimeError:
        # There are no more threads to be had, or the interpreter is shutting down.
        job.finish(future)
    return future


class _Job:
    """A frame that has its host bytes, and whose device bytes are on their way."""

    def __init__(self, plan: _native.Plan, stream: Any) -> None:
        self._plan = plan
        self._draft = _native.draft(plan.size)
        self._image = memoryview(self._draft)
        plan.begin(self._image)
        self._download = Download(*plan.all_holes(), self._image, stream, background=True)

    def finish(self, future: Future[bytes]) -> None:
        try:
            frame = self._frame()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(frame)

    def _frame(self) -> bytes:
        with self._image as image:
            self._download.finish()
            compressed = self._plan.end(image)
        return compressed or self._draft.finish()
