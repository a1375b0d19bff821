"""Files of one frame: replaced atomically, and read through a map."""

from __future__ import annotations

import os
from typing import Any, Literal

from treepack import _mapping, _native, _replacing
from treepack.codec import unpack
from treepack.errors import UnpackError
from treepack.streams import _writer

__all__ = ["load", "save"]

_Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def save(
    tree: Any,
    path: _Path,
    *,
    checksum: bool = False,
    compress: Literal["lz4", "zstd"] | None = None,
    stream: Any = None,
) -> None:
    """Write `tree` to a file, as one frame. The options are those of `pack`.

    The file is replaced in one step, once the new one is on disk. Whatever goes wrong, the old file
    stays whole, and arrays loaded from it stay valid.
    """
    path = _checked_path(path, "save(tree, path)", "write")
    plan = _native.Plan(tree, checksum=checksum, compress=compress, stream=stream)
    _replacing.replace(path, lambda file: plan.write_to(_writer(file)))


def load(
    path: _Path,
    *,
    copy: bool = False,
    device: str = "cpu",
    stream: Any = None,
    trusted: bool = False,
    context: Any = None,
    max_size: int | None = None,
) -> Any:
    """The tree in a file of one frame. The options are those of `unpack`.

    Arrays are writable views of a copy-on-write map: their pages are read when first touched, and
    writing to them never changes the file.
    """
    # A frame's header holds zeros, and no path does.
    if isinstance(path, bytes) and b"\0" in path:
        raise TypeError("load(path) takes a path; for a frame in memory, use unpack")
    path = _checked_path(path, "load(path)", "read")
    try:
        return unpack(
            _mapping.only_frame(path, writable=True),
            copy=copy,
            device=device,
            stream=stream,
            trusted=trusted,
            context=context,
            max_size=max_size,
        )
    except UnpackError as error:
        error.add_note(f"in the file {path!r}")
        raise


def _checked_path(path: _Path, call: str, for_streams: str) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        found = type(path).__name__
        raise TypeError(f"{call} takes a path, not {found}; for an open file, use {for_streams}")
    return os.fsdecode(path)
