"""Checking the paths that users pass, which must be local."""

from __future__ import annotations

import os
import re

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]

# A scheme has two or more letters, since one letter is a Windows drive. One slash is enough, since
# `pathlib` turns "s3://" into "s3:/". fsspec chains schemes with "::".
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+._-]+(::[A-Za-z0-9+._-]+)*:[/\\]")


def is_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def local_path(path: Path, call: str, stream_call: str) -> str:
    """Return `path` as a string. An error names `call`, and suggests `stream_call` for a stream."""
    # Check `str(path)` first, because `os.fspath` makes a cloud path download its object.
    if not isinstance(path, str | bytes):
        refuse_url(str(path) if isinstance(path, os.PathLike) or hasattr(path, "as_uri") else "")
    if not is_path(path):
        found = type(path).__name__
        raise TypeError(f"{call} takes a path, not {found}; for an open file, use {stream_call}")
    refuse_url(name := os.fsdecode(path))
    return name


def refuse_url(name: str) -> None:
    if _URL.match(name):
        raise ValueError(
            f"{name!r} is a URL, and treepack opens only local paths: copy the files, or use write "
            "and read on an open stream. For a local folder of that name, start the path with ./"
        )
