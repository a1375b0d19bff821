"""The frames of a file, with errors that say which frame they are about."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from treepack._io.frames import MappedFile
from treepack._native import Frame
from treepack.cli._sniff import sniff
from treepack.errors import UnpackError


def open_file(path: str) -> MappedFile:
    """Any file but a treepack file is refused, with what it seems to be."""
    file = MappedFile(path)
    if (found := sniff(file.content)).name != "treepack":
        raise UnpackError(f"not a treepack file{found.remark}")
    return file


def split(file: MappedFile) -> Iterator[tuple[int, int, Frame]]:
    """Each frame, after its number and its offset."""
    for number in itertools.count():
        with blaming(number, offset := file.offset):
            frame = next(file, None)
        if frame is None:
            return
        yield number, offset, frame


@contextlib.contextmanager
def blaming(number: int, offset: int) -> Iterator[None]:
    """Say which frame an error is about, unless it is the first."""
    try:
        yield
    except UnpackError as error:
        if number == 0:
            raise
        raise UnpackError(f"frame {number}, at byte {offset}: {error}") from None
