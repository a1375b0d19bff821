"""Copying device arrays into the holes that a planned frame leaves for them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

from treepack import _native
from treepack._arrays.cuda import CudaUsageError, NamedStream
from treepack._arrays.dlpack import Foreign
from treepack._arrays.library import Library
from treepack._arrays.lookup import with_code
from treepack._arrays.streams import check_stream_serves, name_stream
from treepack.cuda._driver import open_stream, start_driver
from treepack.cuda._fallback import copy_by_library
from treepack.cuda._pipeline import Pipeline
from treepack.errors import PackError

# The holes of one library on one device: the device, the library's code, the transfer, and the
# owners of those arrays that came through DLPack or `__cuda_array_interface__`.
Group = tuple[int, int, _native.Transfer, list[Foreign]]


def download(groups: list[Group], stream: Any, pipeline: Pipeline | None = None) -> None:
    """Fill the holes. Given a `pipeline`, only queue the copies, for `finish_download`."""
    own = pipeline or Pipeline(False)
    try:
        named = None
        if stream is not None:
            named = name_stream(stream)
            check_stream_serves(named, {group[0] for group in groups})
        for device, code, transfer, foreign in groups:
            _queue(own, transfer, with_code(code).on_gpu, device, named, foreign)
        if pipeline is None:
            own.finish()
    except BaseException as error:
        _fail(own, error)


def finish_download(pipeline: Pipeline) -> None:
    try:
        pipeline.finish()
    except BaseException as error:
        _fail(pipeline, error)


def _fail(pipeline: Pipeline, error: BaseException) -> NoReturn:
    pipeline.close()
    if isinstance(error, CudaUsageError):
        raise PackError(str(error)) from error.__cause__
    raise error


def _queue(
    pipeline: Pipeline,
    transfer: _native.Transfer,
    library: Library,
    device: int,
    named: NamedStream | None,
    foreign: list[Foreign],
) -> None:
    driver = start_driver(library)
    if driver is None:
        for producer in _producers(foreign):
            with library.using_stream(device, producer):
                library.current_stream(device).owner.synchronize()
        with library.using_stream(device, named):
            return copy_by_library(transfer, library, device)
    stream = open_stream(driver, library, device, named)
    if not foreign:
        return pipeline.queue(transfer, stream, library, named)
    producers = (each for each in _producers(foreign) if each.handle != stream.handle)
    others = [open_stream(driver, library, device, producer) for producer in producers]
    # Copy after the arrays are written, and before they are next overwritten.
    for other in others:
        stream.wait_for(other)
    pipeline.queue(transfer, stream, library, named)
    for other in others:
        other.wait_for(stream)


def _producers(foreign: list[Foreign]) -> Iterable[NamedStream]:
    """The streams that may still be writing to the arrays."""
    return {array.producer.handle: array.producer for array in foreign if array.producer}.values()
