"""Choosing the reader for a file of samples."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from treepack._io.sources import open_source
from treepack.cli._libraries import need
from treepack.cli._samples import json_files, text
from treepack.cli._sniff import sniff

PARQUET = "Parquet"


class Samples(NamedTuple):
    format: str
    # The bytes of the source.
    size: int
    # It tells its argument how many of those bytes have been read.
    read: Callable[[Callable[[int], object]], Iterator[Any]]


def find(path: str, rows_before: int = 0) -> Samples | None:
    """`rows_before` is the number of samples in the earlier parts of a folder."""
    found, size = sniff(open_source(path).map).name, os.path.getsize(path)
    if found == "parquet":
        need("pyarrow", "arrow")
        from treepack.cli._samples import parquet

        return Samples(PARQUET, size, functools.partial(parquet.rows, path, rows_before))
    if found == "unknown" or found in text.COMPRESSIONS:
        if json_files.is_one_array(path):
            return Samples("a JSON array", size, functools.partial(json_files.items, path))
        if json_files.is_lines(path):
            return Samples("JSON Lines", size, functools.partial(json_files.lines, path))
    return None
