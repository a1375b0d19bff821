"""Choosing the reader for a file of samples."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from treepack._io.sources import open_source
from treepack.cli._libraries import require
from treepack.cli._samples import json_files, text
from treepack.cli._sniff import sniff

PARQUET = "Parquet"


class Samples(NamedTuple):
    format: str
    # The size of the source in bytes.
    size: int
    # Yields the samples. It takes a progress callback, and passes it the total bytes read so far.
    read: Callable[[Callable[[int], object]], Iterator[Any]]


def find(path: str, rows_before: int = 0) -> Samples | None:
    """The samples in a Parquet or JSON file, or `None` for another format.

    If the file is one part of a folder, `rows_before` is the number of samples in earlier parts.
    """
    found, size = sniff(open_source(path).map).name, os.path.getsize(path)
    if found == "parquet":
        require("pyarrow", "arrow")
        from treepack.cli._samples import parquet

        return Samples(PARQUET, size, functools.partial(parquet.rows, path, rows_before))
    if found == "unknown" or found in text.COMPRESSIONS:
        if json_files.is_one_array(path):
            return Samples("a JSON array", size, functools.partial(json_files.items, path))
        if json_files.is_lines(path):
            return Samples("JSON Lines", size, functools.partial(json_files.lines, path))
    return None
