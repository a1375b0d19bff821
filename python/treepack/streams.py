"""Frames on binary streams: open files, pipes and sockets."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
from collections.abc import Callable, Iterator
from typing import Any, Literal

from treepack import _native
from treepack.codec import unpack
from treepack.errors import UnpackError

__all__ = ["iter_read", "read", "write"]

# The most that one call moves. Wrappers such as gzip copy whatever they are given or asked for.
_CHUNK = 4 << 20
# A frame up to this size goes out in one write, which a socket sends without waiting.
_ONE_WRITE = 64 << 10
# A header is believed up to this length. Past it, the buffer grows by _GROWTH as bytes arrive.
_BELIEVED = 16 << 20
_GROWTH = 16


def write(
    tree: Any,
    file: Any,
    *,
    checksum: bool = False,
    compress: Literal["lz4", "zstd"] | None = None,
    stream: Any = None,
) -> int:
    """Write one frame to a blocking binary stream or socket, and return its size.

    The options are those of `pack`. Nothing is written if the tree is refused. A stream that cannot
    seek, such as a pipe, is flushed, since someone is waiting at its other end.
    """
    put = _writer(file)
    plan = _native.Plan(tree, checksum=checksum, compress=compress, stream=stream)
    if plan.size <= _ONE_WRITE:
        frame = memoryview(plan.to_bytes())
        put(frame)
        size = len(frame)
    else:
        size = plan.write_to(put)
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


def read(
    file: Any,
    *,
    copy: bool = False,
    device: str = "cpu",
    stream: Any = None,
    trusted: bool = False,
    context: Any = None,
    max_size: int | None = None,
) -> Any:
    """The next tree on a blocking binary stream or socket. No byte after its frame is consumed.

    Raises `EOFError` at a clean end, and `UnpackError` if the stream ends inside a frame. The
    options are those of `unpack`, and a frame longer than `max_size` is refused unread.
    """
    frame = _next_frame(_reader(file), max_size)
    if frame is None:
        raise EOFError("the stream has no more frames")
    return unpack(
        frame,
        copy=copy,
        device=device,
        stream=stream,
        trusted=trusted,
        context=context,
        max_size=max_size,
    )


def iter_read(
    file: Any,
    *,
    copy: bool = False,
    device: str = "cpu",
    stream: Any = None,
    trusted: bool = False,
    context: Any = None,
    max_size: int | None = None,
) -> Iterator[Any]:
    """Each tree that `read` gives, up to the stream's clean end."""
    build = functools.partial(
        unpack,
        copy=copy,
        device=device,
        stream=stream,
        trusted=trusted,
        context=context,
        max_size=max_size,
    )
    return _trees(_reader(file), build, max_size)


def _trees(
    read_into: Callable[[memoryview], int | None], build: Callable[..., Any], max_size: int | None
) -> Iterator[Any]:
    while (frame := _next_frame(read_into, max_size)) is not None:
        yield build(frame)
        del frame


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


def _next_frame(
    read_into: Callable[[memoryview], int | None], max_size: int | None
) -> memoryview | None:
    """The next frame, in writable and aligned memory of its own, or None at a clean end."""
    frame = memoryview(bytearray(_native.HEADER_SIZE))
    filled = _fill(read_into, frame, 0)
    if not filled:
        return None
    length = _native.frame_length(frame[:filled])
    if max_size is not None and length > max_size:
        raise UnpackError(f"the frame is {length} bytes long, over max_size={max_size}")
    # Counted down from the length, so that the last move copies a small part of the frame.
    sizes = [length]
    while sizes[-1] > _BELIEVED:
        sizes.append(sizes[-1] // _GROWTH)
    for size in reversed(sizes):
        grown = memoryview(_native.allocate(size))
        grown[:filled] = frame
        frame = grown
        filled = _fill(read_into, frame, filled)
        if filled < size:
            raise UnpackError(
                f"the frame is truncated: the stream ends after {filled} of its {length} bytes"
            )
    return frame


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
