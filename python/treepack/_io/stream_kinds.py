"""Telling what a file-like object or a socket can do."""

from __future__ import annotations

import io
from typing import Any

# The most bytes in one read or write. Wrappers such as gzip allocate a copy of each call's data.
CHUNK = 4 << 20


def is_writable_stream(file: Any) -> bool:
    has_method = hasattr(file, "write") or hasattr(file, "sendall")
    return has_method and not isinstance(file, io.TextIOBase)


def is_readable_stream(file: Any) -> bool:
    has_method = hasattr(file, "readinto") or hasattr(file, "recv_into") or hasattr(file, "read")
    return has_method and not isinstance(file, io.TextIOBase)


def is_seekable(file: Any) -> bool:
    """A `GzipFile` always claims to be seekable, so the file that it wraps is asked as well."""
    try:
        return bool(file.seekable()) and (not hasattr(file, "fileobj") or is_seekable(file.fileobj))
    except (AttributeError, io.UnsupportedOperation, NotImplementedError):
        return False
