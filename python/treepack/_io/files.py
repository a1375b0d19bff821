"""`save` and `load`: files that hold a single frame."""

from __future__ import annotations

import os
from typing import Any, Unpack

from treepack import _native
from treepack._io import atomic
from treepack._io.paths import Path, is_path, local_path
from treepack._io.sources import open_source, read_last_frame
from treepack._io.stream_writer import writer
from treepack._native import unpack
from treepack._options import PackOptions, UnpackOptions, with_checksum, with_options_of
from treepack.errors import UnpackError

__all__ = ["load", "save"]


@with_options_of(_native.pack, checksum=True)
def save(tree: Any, path: Path, **options: Unpack[PackOptions]) -> None:
    """Write `tree` to a file, as one frame.

    The file is replaced atomically, once the new one is on disk. After any failure, the old file
    is intact. The options are those of `pack`, but `checksum` is true by default.
    """
    is_stream_or_path = is_path(path) or hasattr(path, "seekable")
    if isinstance(tree, str | os.PathLike) and not is_stream_or_path:
        raise TypeError("the arguments are swapped: it is save(tree, path)")
    path = local_path(path, "save(tree, path)", "write")
    plan = _native.Plan(tree, **with_checksum(options))
    atomic.replace(path, lambda file: plan.write_to(writer(file), lend=True))


@with_options_of(_native.unpack)
def load(path: Path, *, mmap: bool = False, **options: Unpack[UnpackOptions]) -> Any:
    """Read the tree that `save` wrote, and check its checksum. The options are those of `unpack`.

    With `mmap`, the arrays are views of a copy-on-write map instead. Their pages are read when
    first touched, no checksum is checked, and the file must not change while they are alive.
    """
    # Catch a frame that was passed as the path: every frame has a zero byte, and no path does.
    if isinstance(path, bytes) and b"\0" in path:
        raise TypeError("load(path) takes a path; for a frame in memory, use unpack")
    path = local_path(path, "load(path)", "read")
    try:
        if options:
            _native.check_options(**options)
        # The file stays open while it is unpacked, so that an upload to a GPU can read from it.
        with open_source(path, mmap=bool(mmap), writable=True) as source:
            frame = read_last_frame(source, 0, options.get("max_size"))
            # A compressed frame is read whole in any case, so its checksum is still checked.
            return unpack(frame.unchecked() if mmap and not frame.compress else frame, **options)
    except UnpackError as error:
        error.add_note(f"in the file {path!r}")
        raise
