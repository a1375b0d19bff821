"""`write`, `read` and `iter_read`: frames on open files, pipes and sockets."""

from __future__ import annotations

import functools
import io
from collections.abc import Iterator
from typing import Any, Unpack

from treepack import _native
from treepack._io.stream_kinds import is_readable_stream, is_writable_stream
from treepack._io.stream_reader import FrameReader
from treepack._io.stream_recovery import RecoveringReader
from treepack._io.stream_writer import write_frame
from treepack._native import unpack
from treepack._options import PackOptions, Tree, UnpackOptions, with_checksum, with_options_of

__all__ = ["iter_read", "read", "write"]


@with_options_of(_native.pack, checksum=True)
def write(tree: Any, file: Any, **options: Unpack[PackOptions]) -> int:
    """Write one frame to a blocking binary stream or socket, and return its size.

    The options are those of `pack`, but `checksum` is true by default. Nothing is written if the
    tree cannot be packed, and after any error a regular file is restored to its old content.
    Threads and processes that write to the same stream take turns.
    """
    if not is_writable_stream(file):
        if is_writable_stream(tree):
            raise TypeError("the arguments are swapped: it is write(tree, file)")
        raise _not_a_stream_error(file, "wb", "save")
    return write_frame(_native.Plan.compressing(tree, **with_checksum(options)), file)


@with_options_of(_native.unpack)
def read(file: Any, **options: Unpack[UnpackOptions[Tree]]) -> Tree:
    """Read the next tree from a blocking binary stream or socket, and not a byte more.

    Raises `EOFError` if the stream ends between frames, and `UnpackError` if it ends inside one.
    The options are those of `unpack`. A frame longer than `max_size` is refused before it is read.
    """
    frame = _make_reader(FrameReader, file, options).next_frame()
    if frame is None:
        raise EOFError("the stream has no more frames")
    return unpack(frame, **options)


@with_options_of(_native.unpack)
def iter_read(
    file: Any, *, recover: bool = False, **options: Unpack[UnpackOptions[Tree]]
) -> Iterator[Tree]:
    """Yield each tree in a stream, as `read` would, until the stream ends.

    With `recover`, damage is not an error: reading resumes at the next complete frame that has a
    checksum, and a `RuntimeWarning` says which bytes were skipped.
    """
    reader = _make_reader(RecoveringReader if recover else FrameReader, file, options)
    # Unlike a generator, `map` goes on after a frame that does not unpack.
    return map(functools.partial(unpack, **options), _frames(reader))


def _frames(reader: FrameReader) -> Iterator[_native.Frame]:
    """A generator, so that it ends after an error of the stream itself."""
    yield from iter(reader.next_frame, None)


def _make_reader(reader_class: type[FrameReader], file: Any, options: UnpackOptions) -> FrameReader:
    if options:
        _native.check_options_and_device(**options)
    if not is_readable_stream(file):
        raise _not_a_stream_error(file, "rb", "load")
    return reader_class(file, options.get("max_size"))


def _not_a_stream_error(file: Any, mode: str, path_call: str) -> TypeError:
    if isinstance(file, io.TextIOBase):
        return TypeError(f"frames are binary: open the file with {mode!r}, or pass its .buffer")
    return TypeError(
        f"expected a binary stream or a socket, not {type(file).__name__}; "
        f"for a path, use open(path, {mode!r}) or {path_call}"
    )
