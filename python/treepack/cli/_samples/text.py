"""Opening a text file, which may be compressed."""

from __future__ import annotations

import contextlib
import importlib
import io
import json
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

from treepack.cli._libraries import reading, require
from treepack.cli._sniff import sniff

# The supported compression formats, as `sniff` names them.
COMPRESSIONS = {"gzip", "bzip2", "xz", "zstd"}
SUFFIXES = ".gz", ".bz2", ".xz", ".zst", ".zstd"
# Large dumps are often made with `zstd --long=31`. zstd refuses so large a window by default.
_ZSTD_WINDOW_BITS = 31


@contextlib.contextmanager
def opened(path: str, place: Callable[[], str] = str) -> Iterator[tuple[IO[str], IO[bytes]]]:
    """Yield the decoded text stream and the raw file. Undecodable bytes become surrogates.

    `place` is called after an error, for the position to name in its message.
    """
    with open(path, "rb") as file, reading("the file", place):
        content = _decompressed(file)
        encoding = json.detect_encoding(content.peek(4)[:4])
        with io.TextIOWrapper(content, encoding, "surrogateescape") as text:
            yield text, file


def _decompressed(file: io.BufferedReader) -> Any:
    match sniff(memoryview(file.peek())).name:
        case "gzip":
            return importlib.import_module("gzip").open(file)
        case "bzip2":
            content = importlib.import_module("bz2").open(file)
        case "xz":
            content = importlib.import_module("lzma").open(file)
        case "zstd":
            zstd = require("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
            window = zstd.DecompressionParameter.window_log_max
            content = zstd.open(file, options={window: _ZSTD_WINDOW_BITS})
        case _:
            return file
    # A file may be several compressed streams joined together. By default these modules treat a
    # damaged later stream as trailing garbage, and silently drop it. Make them raise instead.
    content._buffer.raw._trailing_error = ()
    return content
