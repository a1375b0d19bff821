"""Frames on binary streams: open files, pipes and sockets."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
from collections.abc import Callable, Iterator
from typing import Any, Unpack

from treepack import _native
from treepack._options import PackOptions, UnpackOptions, with_options_of
from treepack.codec import unpack
from treepack.codec._frames import next_frame
from treepack.errors import UnpackError

__all__ = ["iter_read", "read", "write"]

# The most that one call moves. Wrappers such as gzip copy whatever they are given or asked for.
_CHUNK = 4 << 20
# A frame up to this size goes out in one write, which a socket sends without waiting.
_ONE_WRITE = 64 << 10
# A header is believed up to this length. Past it, the buffer grows by _GROWTH as bytes arrive.
_BELIEVED = 16 << 20
_GROWTH = 16


@with_options_of(_native.pack)
def write(tree: Any, file: Any, **options: Unpack[PackOptions]) -> int:
    """Write one frame to a blocking binary stream or socket, and return its size.

    The options are those of `pack`. Nothing is written if the tree is refused. A stream that cannot
    seek, such as a pipe, is flushed, since someone is waiting at its other end.
    """
    put = _writer(file)
    size = _native.Plan(tree, **options).write_to(put, _ONE_WRITE)
    if isinstance(file, io.IOBase) and not _is_stored(file):
        # An upload to a cloud store can neither seek nor flush.
        with contextlib.suppress(io.UnsupportedOperation, NotImplementedError):
            file.flush()
    return size


def _is_stored(file: Any) -> bool:
    """Whether `file` can seek. gzip always says so, so the stream under it is asked."""
    try:
        return bool(file.seekable()) and (not hasattr(file, "fileobj") or _is_stored(file.fileobj))
    except (AttributeError, io.UnsupportedOperation, NotImplementedError):
        return False


@with_options_of(_native.unpack)
def read(file: Any, **options: Unpack[UnpackOptions]) -> Any:
    """The next tree on a blocking binary stream or socket. No byte after its frame is consumed.

    Raises `EOFError` at a clean end, and `UnpackError` if the stream ends inside a frame. The
    options are those of `unpack`, and a frame longer than `max_size` is refused unread.
    """
    frame = _frames(file, options)()
    if frame is None:
        raise EOFError("the stream has no more frames")
    return unpack(frame, **options)


@with_options_of(_native.unpack)
def iter_read(file: Any, **options: Unpack[UnpackOptions]) -> Iterator[Any]:
    """Each tree that `read` gives, up to the stream's clean end."""
    return _trees(_frames(file, options), options)


def _trees(frames: Callable[[], _native.Frame | None], options: UnpackOptions) -> Iterator[Any]:
    while (frame := frames()) is not None:
        yield unpack(frame, **options)
        del frame


def _frames(file: Any, options: UnpackOptions) -> Callable[[], _native.Frame | None]:
    if options:
        _native.check_options(**options)
    extend = functools.partial(_extend, _reader(file), options.get("max_size"))
    return functools.partial(next_frame, extend, "stream")


def _writer(file: Any) -> Callable[[memoryview], None]:
    """A function that writes all of a view, however little `file` takes at a time."""
    _check_stream(file, ("sendall", "write"), "wb", "save")
    write_some = file.send if hasattr(file, "sendall") else file.write

    def put(data: memoryview) -> None:
        done = 0
        while done < len(data):
            # Released at once, so that not even a traceback keeps hold of borrowed memory.
            with data[done : done + _CHUNK] as chunk:
                count = write_some(chunk)
                # Outside `io`, a write method that takes everything often returns nothing.
                if count is None and not isinstance(file, io.RawIOBase):
                    count = len(chunk)
            if not count:
                raise BlockingIOError(errno.EAGAIN, "write needs a blocking stream")
            done += count

    return put


def _reader(file: Any) -> Callable[[memoryview], int | None]:
    """The `readinto` of `file`, by whatever name."""
    _check_stream(file, ("recv_into", "readinto", "read"), "rb", "load")

    def copy_into(buffer: memoryview) -> int | None:
        data = file.read(len(buffer))
        if data is None:
            return None
        buffer[: len(data)] = data
        return len(data)

    return getattr(file, "recv_into", None) or getattr(file, "readinto", copy_into)


def _check_stream(file: Any, methods: tuple[str, ...], mode: str, for_paths: str) -> None:
    if isinstance(file, io.TextIOBase):
        raise TypeError(f"frames are binary: open the file with {mode!r}, or pass its .buffer")
    for method in methods:
        if hasattr(file, method):
            return
    raise TypeError(
        f"expected a binary stream or a socket, not {type(file).__name__}; "
        f"for a path, use open(path, {mode!r}) or {for_paths}"
    )


def _extend(
    read_into: Callable[[memoryview], int | None], max_size: int | None, data: memoryview, size: int
) -> memoryview:
    """`data` and what follows it, in writable and aligned memory of its own."""
    if not data:
        header = memoryview(bytearray(size))
        return header[: _fill(read_into, header, 0)]
    if max_size is not None and size > max_size:
        raise UnpackError(f"the frame is {size} bytes long, over max_size={max_size}")
    # Counted down from the size, so that the last move copies a small part of the frame.
    sizes = [size]
    while sizes[-1] > _BELIEVED:
        sizes.append(sizes[-1] // _GROWTH)
    for size in reversed(sizes):
        grown = memoryview(_native.allocate(size))
        grown[: len(data)] = data
        data, filled = grown, _fill(read_into, grown, len(data))
        if filled < size:
            return data[:filled]
    return data


def _fill(read_into: Callable[[memoryview], int | None], buffer: memoryview, filled: int) -> int:
    """Read on until `buffer` is full or the stream ends, and return how much it then holds."""
    while filled < len(buffer):
        try:
            count = read_into(buffer[filled : filled + _CHUNK])
        except EOFError as error:
            # From gzip, bz2 or lzma, this means a cut file. It must not pass for a clean end.
            raise UnpackError(f"the stream is truncated: {error}") from error
        if count is None:
            raise BlockingIOError(errno.EAGAIN, "read needs a blocking stream")
        if count == 0:
            break
        filled += count
    return filled
