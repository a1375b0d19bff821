"""Frames on binary streams: open files, pipes and sockets."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from typing import Any, Unpack

from treepack import _native
from treepack._io.stream_kinds import is_readable_stream, is_writable_stream
from treepack._io.stream_reader import FrameReader
from treepack._io.stream_recovery import RecoveringReader
from treepack._io.stream_writer import write_frame
from treepack._native import unpack
from treepack._options import PackOptions, UnpackOptions, with_checksum, with_options_of

__all__ = ["iter_read", "read", "write"]


@with_options_of(_native.pack, checksum=True)
def write(tree: Any, file: Any, **options: Unpack[PackOptions]) -> int:
    """Write one frame to a blocking binary stream or socket, and return its size.

    The options are those of `pack`, but `checksum` is true by default. Nothing is written if the
    tree is refused, and a file is left as it was by any error. Threads and processes that write to
    one stream take turns.
    """
    if not is_writable_stream(file):
        if is_writable_stream(tree):
            raise TypeError("the arguments are swapped: it is write(tree, file)")
        raise _no_stream(file, "wb", "save")
    return write_frame(_native.Plan.compressing(tree, **with_checksum(options)), file)


@with_options_of(_native.unpack)
def read(file: Any, **options: Unpack[UnpackOptions]) -> Any:
    """The next tree on a blocking binary stream or socket. No byte after its frame is consumed.

    Raises `EOFError` at a clean end, and `UnpackError` if the stream ends inside a frame. The
    options are those of `unpack`, and a frame longer than `max_size` is refused unread.
    """
    frame = _reader(FrameReader, file, options).next_frame()
    if frame is None:
        raise EOFError("the stream has no more frames")
    return unpack(frame, **options)


@with_options_of(_native.unpack)
def iter_read(
    file: Any, *, recover: bool = False, **options: Unpack[UnpackOptions]
) -> Iterator[Any]:
    """Each tree that `read` gives, up to the stream's clean end.

    With `recover`, damage is no error: it goes on at the next whole frame that has a checksum, and
    a `RuntimeWarning` says which bytes it passed over.
    """
    reader = _reader(RecoveringReader if recover else FrameReader, file, options)
    return _trees(reader.next_frame, options)


def _trees(frames: Callable[[], _native.Frame | None], options: UnpackOptions) -> Iterator[Any]:
    while (frame := frames()) is not None:
        yield unpack(frame, **options)
        del frame


def _reader(kind: type[FrameReader], file: Any, options: UnpackOptions) -> FrameReader:
    if options:
        _native.check_options(**options)
    if not is_readable_stream(file):
        raise _no_stream(file, "rb", "load")
    return kind(file, options.get("max_size"))


def _no_stream(file: Any, mode: str, for_paths: str) -> TypeError:
    if isinstance(file, io.TextIOBase):
        return TypeError(f"frames are binary: open the file with {mode!r}, or pass its .buffer")
    return TypeError(
        f"expected a binary stream or a socket, not {type(file).__name__}; "
        f"for a path, use open(path, {mode!r}) or {for_paths}"
    )
