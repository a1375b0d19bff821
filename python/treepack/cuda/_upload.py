"""Copying a frame's arrays to devices, without waiting for the work that is queued there.

The copies run on a stream of our own. But a library hands out a stream's freed memory at once,
while that stream's earlier work may still use it. So the arrays are allocated on the caller's
stream only if that is idle. Otherwise they are allocated on ours, and *lent* to the caller's: their
memory is not reused until that stream is done with it.
"""

from __future__ import annotations

import functools
from typing import Any

from treepack import _native
from treepack._arrays.cuda import CudaUsageError, NamedStream
from treepack._arrays.library import HOST, Library
from treepack._arrays.lookup import with_code
from treepack._arrays.reaper import Reaper
from treepack._arrays.streams import check_stream_serves, name_stream
from treepack.cuda._driver import any_library, open_stream, own_stream, start_driver
from treepack.cuda._fallback import copy_by_library
from treepack.cuda._pipeline import Pipeline
from treepack.errors import UnpackError

# Ends the pipelines of `non_blocking` uploads, which keep their frames until then.
PENDING_UPLOADS = Reaper("treepack-upload")
# Like `HOST`, these stand in place of a device's number.
_SOURCE, _CURRENT = -2, -3


def upload(
    uploads: _native.Uploads | None, device: Any, stream: Any, copy: bool, non_blocking: bool
) -> None:
    """Make and fill the device arrays of `uploads`. With None, only check the other arguments."""
    pipeline = Pipeline(non_blocking)
    try:
        # `str` turns a torch.device into its name, such as "cuda:1".
        target, named = _parse_device(str(device)), None
        if stream is not None and (uploads or target != _SOURCE):
            named = name_stream(stream)
            if target == _CURRENT and named.device is not None:
                target = named.device
        groups = _group(uploads, target) if uploads else {}
        if not (uploads and groups):
            if target != _SOURCE:
                _find_device(any_library(), target)
            return
        if named:
            check_stream_serves(named, {_find_device(*key) for key in groups})
        for (library, number), columns in groups.items():
            number = _find_device(library, number)
            _queue(pipeline, uploads, columns, library, number, named, copy, non_blocking)
        if non_blocking and PENDING_UPLOADS.start():
            PENDING_UPLOADS.put(pipeline.close)
        else:
            pipeline.finish()
    except BaseException as error:
        pipeline.close()
        if isinstance(error, CudaUsageError):
            raise UnpackError(str(error)) from error.__cause__
        raise


def _parse_device(name: str) -> int:
    return _SOURCE if name == "source" else int(name[len("cuda:") :] or _CURRENT)


def _find_device(library: Library, number: int) -> int:
    """The library's current device for `_CURRENT`, or else `number` if that device exists."""
    if number == _CURRENT:
        return library.current_device()
    if number >= (count := library.count_devices()):
        present = "only cuda:0" if count == 1 else f"cuda:0 to cuda:{count - 1}"
        raise CudaUsageError(
            f"there is no device cuda:{number}; this process has {present}: "
            'name one of those, or unpack with device="cuda" or device="cpu"'
        )
    return number


@functools.lru_cache(maxsize=256)
def _device_library(code: int, dtype: Any) -> Library | None:
    library = with_code(code)
    return library.on_gpu if library.can_upload(dtype) else None


def _group(uploads: _native.Uploads, target: int) -> dict[tuple[Library, int], list[int]]:
    """The columns that go up, by the library that makes their arrays and by device."""
    groups: dict[tuple[Library, int], list[int]] = {}
    for column, (code, dtype, source) in enumerate(uploads.styles()):
        number = source if target == _SOURCE else target
        if number != HOST and (library := _device_library(code, dtype)):
            groups.setdefault((library, number), []).append(column)
    return groups


def _queue(
    pipeline: Pipeline,
    uploads: _native.Uploads,
    columns: list[int],
    library: Library,
    device: int,
    named: NamedStream | None,
    copy: bool,
    non_blocking: bool,
) -> None:
    driver = start_driver(library)
    if driver is None:
        with library.using_stream(device, named):
            return copy_by_library(_place(uploads, columns, library, device, copy), library, device)
    theirs = open_stream(driver, library, device, named)
    ours, ours_named = own_stream(device, "uploads")
    # Our stream and the kernel are in the primary context, and cannot serve any other.
    if theirs.is_primary and theirs.is_idle():
        if named is None:
            transfer = _place(uploads, columns, library, device, copy)
        else:
            with library.using_stream(device, named):
                transfer = _place(uploads, columns, library, device, copy)
        # An allocator can queue work, and another thread may have done so meanwhile.
        ours.wait_for(theirs)
    elif theirs.is_primary and library.can_lend_to(
        borrower := named or library.current_stream(device)
    ):
        with library.using_stream(device, ours_named):
            transfer = _place(uploads, columns, library, device, copy, borrower)
    else:
        with library.using_stream(device, named):
            transfer = _place(uploads, columns, library, device, copy)
        return pipeline.queue(transfer, theirs, library, named)
    pipeline.queue(transfer, ours, library, ours_named)
    if non_blocking:
        theirs.wait_for(ours)


def _place(
    uploads: _native.Uploads,
    columns: list[int],
    library: Library,
    device: int,
    copy: bool,
    borrower: NamedStream | None = None,
) -> _native.Transfer:
    """Allocate the columns' arrays on the library's current stream."""
    try:
        made = library.empty_arrays(uploads.parts(columns), device, copy, borrower)
    except library.memory_error:
        raise
    except (OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise UnpackError(f"the device cannot hold an array: {error}") from error
    return uploads.place(columns, *made)
