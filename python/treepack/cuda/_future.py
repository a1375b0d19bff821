"""Packing that does not wait for the device."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from typing import Any, Literal

from treepack import _native
from treepack.cuda._download import Download


def pack_async(
    tree: Any,
    *,
    checksum: bool = False,
    compress: Literal["lz4", "zstd"] | None = None,
    stream: Any = None,
) -> Future[bytes]:
    """Like `pack`, but return once the device's copies are queued; a thread finishes the frame.

    Host leaves are copied before this returns. Device leaves may be dropped at once, and later work
    on `stream` may overwrite them. It waits for the device only if the staging budget runs out.
    """
    job = _Job(_native.Plan(tree, checksum=checksum, compress=compress), stream, compress is None)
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

    def __init__(self, plan: _native.Plan, stream: Any, plain: bool) -> None:
        self._plan, self._plain = plan, plain
        self._draft = _native.draft(plan.size)
        self._image = memoryview(self._draft)
        plan.fill(self._image)
        self._download = Download(*plan.holes(), self._image, stream, background=True)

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
            if not self._plain:
                return self._plan.to_bytes(image)
            self._plan.seal(image)
        return self._draft.finish()
