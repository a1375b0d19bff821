"""The frames of a file, found from their headers alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from treepack import _mapping, _native
from treepack.cli._sniff import sniff
from treepack.errors import UnpackError

# The header's feature bits, as in docs/format.md.
_FEATURES_AT = 40
_CHECKSUM = 1
_CODECS = {2: "lz4", 4: "zstd"}


class Frame(NamedTuple):
    number: int
    offset: int
    data: memoryview

    @property
    def checksum(self) -> bool:
        return bool(self.data[_FEATURES_AT] & _CHECKSUM)

    @property
    def compress(self) -> str | None:
        return next((name for bit, name in _CODECS.items() if self.data[_FEATURES_AT] & bit), None)


def open_file(path: str) -> memoryview:
    """The content of a treepack file. Any other file is refused, with what it seems to be."""
    content = _mapping.content(path, writable=False)
    found = sniff(content)
    if found.name == "treepack":
        return content
    raise UnpackError(f"not a treepack file{found.remark}")


def split(content: memoryview) -> Iterator[Frame]:
    number = offset = 0
    while offset < len(content):
        with blaming(number, offset):
            length = _native.frame_length(content[offset : offset + _native.HEADER_SIZE])
            data = content[offset : offset + length]
            if len(data) < length:
                raise UnpackError(f"truncated: the file ends after {len(data)} of {length} bytes")
        yield Frame(number, offset, data)
        number, offset = number + 1, offset + length


@contextlib.contextmanager
def blaming(number: int, offset: int) -> Iterator[None]:
    """Say which frame an error is about, unless it is the first."""
    try:
        yield
    except UnpackError as error:
        if number == 0:
            raise
        raise UnpackError(f"frame {number}, at byte {offset}: {error}") from None
