"""`pack_async`: packing that does not wait for the device."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from typing import Any, Unpack

from treepack import _native
from treepack._options import PackOptions, with_options_of
from treepack.cuda._download import download, finish_download
from treepack.cuda._pipeline import Pipeline


@with_options_of(_native.pack)
def pack_async(tree: Any, **options: Unpack[PackOptions]) -> Future[bytes]:
    """Like `pack`, but return once the copies from the device are queued. A thread does the rest.

    Values in host memory are copied before this returns. Device arrays may be freed at once, and
    later work on `stream` may overwrite them. The call waits for the device only if the staging
    budget runs out.
    """
    pending = _PendingFrame(_native.Plan(tree, **options), options.get("stream"))
    future: Future[bytes] = Future()
    # Queued copies cannot be cancelled, so the future cannot be either.
    future.set_running_or_notify_cancel()
    try:
        threading.Thread(target=pending.finish, args=(future,), name="treepack-pack-async").start()
    except RuntimeError:
        # No thread can be started, or the interpreter is shutting down.
        pending.finish(future)
    return future


class _PendingFrame:
    """A frame whose host data has been written, and whose device data is still being copied."""

    def __init__(self, plan: _native.Plan, stream: Any) -> None:
        # The plan keeps the device arrays alive.
        self._plan = plan
        self._draft = _native.draft(plan.size)
        self._pipeline = Pipeline(background=True)
        if groups := plan.begin(self._draft):
            download(groups, stream, self._pipeline)

    def finish(self, future: Future[bytes]) -> None:
        try:
            frame = self._frame()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(frame)

    def _frame(self) -> bytes:
        finish_download(self._pipeline)
        return self._plan.end(self._draft) or self._draft.finish()
