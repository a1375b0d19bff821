"""The frames of a file, with errors that say which frame they are about."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from treepack._io.sources import open_source
from treepack._native import ByteSource, Frame
from treepack.cli._sniff import sniff
from treepack.errors import UnpackError


def open_file(path: str) -> ByteSource:
    """Any file but a treepack file is refused, with what it seems to be."""
    file = open_source(path)
    if (found := sniff(file.map)).name != "treepack":
        raise UnpackError(f"not a treepack file{found.remark}")
    return file


def split(file: ByteSource) -> Iterator[tuple[int, int, Frame]]:
    """Each frame, after its number and its offset."""
    number = offset = 0
    while offset < file.size:
        with blaming(number, offset):
            frame = Frame.read(file, offset, None)
        yield number, offset, frame
        number, offset = number + 1, offset + frame.size


@contextlib.contextmanager
def blaming(number: int, offset: int) -> Iterator[None]:
    """Say which frame an error is about, unless it is the first."""
    try:
        yield
    except UnpackError as error:
        if number == 0:
            raise
        raise UnpackError(f"frame {number}, at byte {offset}: {error}") from None
