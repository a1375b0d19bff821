"""The paths that users pass."""

from __future__ import annotations

import os
import re

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]

# One letter is a Windows drive. `pathlib` turns "s3://" into "s3:/", and fsspec chains with "::".
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+._-]+(::[A-Za-z0-9+._-]+)*:[/\\]")


def is_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def local_path(path: Path, call: str, for_streams: str) -> str:
    """`path` as a string. `call` and `for_streams` are for the error if it is no local path."""
    # First by its own text: asked for its path, a cloud path would download the object to a cache.
    if not isinstance(path, str | bytes):
        refuse_url(str(path) if isinstance(path, os.PathLike) or hasattr(path, "as_uri") else "")
    if not is_path(path):
        found = type(path).__name__
        raise TypeError(f"{call} takes a path, not {found}; for an open file, use {for_streams}")
    refuse_url(name := os.fsdecode(path))
    return name


def refuse_url(name: str) -> None:
    if _URL.match(name):
        raise ValueError(
            f"{name!r} is a URL, and treepack opens only local paths: copy the files, or use write "
            "and read on an open stream. For a local folder of that name, start the path with ./"
        )
