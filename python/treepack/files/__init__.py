"""Files of one frame: replaced atomically, and read through a map."""

from __future__ import annotations

import os
from contextlib import nullcontext
from typing import Any, Unpack

from treepack import _native
from treepack._options import PackOptions, UnpackOptions, with_options_of
from treepack.codec import unpack
from treepack.codec._frames import MappedFile, regular_file
from treepack.errors import UnpackError
from treepack.files import _replacing
from treepack.streams import _writer

__all__ = ["load", "save"]

_Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]


@with_options_of(_native.pack)
def save(tree: Any, path: _Path, **options: Unpack[PackOptions]) -> None:
    """Write `tree` to a file, as one frame. The options are those of `pack`.

    The file is replaced in one step, once the new one is on disk. Whatever goes wrong, the old file
    stays whole, and arrays loaded from it stay valid.
    """
    path = _checked_path(path, "save(tree, path)", "write")
    plan = _native.Plan(tree, **options)
    _replacing.replace(path, lambda file: plan.write_to(_writer(file)))


@with_options_of(_native.unpack)
def load(path: _Path, **options: Unpack[UnpackOptions]) -> Any:
    """The tree in a file of one frame. The options are those of `unpack`.

    Arrays are writable views of a copy-on-write map: their pages are read when first touched, and
    writing to them never changes the file.
    """
    # A frame's header holds zeros, and no path does.
    if isinstance(path, bytes) and b"\0" in path:
        raise TypeError("load(path) takes a path; for a frame in memory, use unpack")
    path = _checked_path(path, "load(path)", "read")
    try:
        if str(options.get("device")).startswith(("cuda", "source")):
            return _load_to_device(path, options)
        return unpack(MappedFile(path, writable=True).only_frame(), **options)
    except UnpackError as error:
        error.add_note(f"in the file {path!r}")
        raise


def _load_to_device(path: str, options: UnpackOptions) -> Any:
    """Faulting the map in page by page would take longer than the transfer."""
    from treepack.cuda._sources import from_file

    regular_file(path, "treepack.read")
    with open(path, "rb", buffering=0) as file:
        mapped = MappedFile(path, writable=True)
        # If `save` has just replaced the file, the map may be of the new one.
        is_mapped = os.path.samestat(os.fstat(file.fileno()), os.stat(path))
        with from_file(file.fileno(), mapped.content) if is_mapped else nullcontext():
            return unpack(mapped.only_frame(), **options)


def _checked_path(path: _Path, call: str, for_streams: str) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        found = type(path).__name__
        raise TypeError(f"{call} takes a path, not {found}; for an open file, use {for_streams}")
    return os.fsdecode(path)
