"""Packing on one thread the arrays that another thread's current streams are still writing."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from treepack import _native
from treepack._arrays.cuda import LEGACY_STREAM, CudaUsageError
from treepack._arrays.library import Library
from treepack._arrays.lookup import imported_cuda_libraries
from treepack.cuda._driver import own_stream

# The end of the work that was queued on a library's current stream on a device.
Mark = tuple[Library, int, _native.Event]


def mark_current_streams() -> list[Mark]:
    """Mark this thread's current streams, except default ones, which every thread has.

    A task that has a mark is packed on another stream, so the default stream is then marked too.
    """
    marks = []
    devices = _native.cuda_devices_in_use()
    for library in imported_cuda_libraries():
        if devices == [] or not (library.may_use_cuda() and _has_gpu(library)):
            continue
        if devices is None:
            # There is no driver to record an event with.
            named = library.current_stream(library.current_device())
            if named.handle > LEGACY_STREAM:
                named.owner.synchronize()
        for device in devices or ():
            if (handle := library.stream_handle(device)) > LEGACY_STREAM:
                streams = (
                    _native.cuda_driver().stream(device, each) for each in (handle, LEGACY_STREAM)
                )
                marks += [
                    (library, device, each.record(False))
                    for each in streams
                    if not each.is_capturing()
                ]
    return marks


@contextmanager
def ordered_after(marks: Sequence[Mark]) -> Iterator[None]:
    """During the block, the libraries' work follows the marks."""
    with ExitStack() as stack:
        for library, device, event in marks:
            # Not the marked stream itself, which may be gone or capturing by now.
            stream, named = own_stream(device, "tasks")
            stream.wait_for_event(event)
            stack.enter_context(library.using_stream(device, named))
        yield


@functools.cache
def _has_gpu(library: Library) -> bool:
    try:
        return library.count_devices() > 0
    except CudaUsageError:
        return False
