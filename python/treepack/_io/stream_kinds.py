"""What kind of stream an object is."""

from __future__ import annotations

import io
from typing import Any

# The most that one call moves. Wrappers such as gzip copy whatever they are given or asked for.
CHUNK = 4 << 20


def is_writable_stream(file: Any) -> bool:
    has_method = hasattr(file, "write") or hasattr(file, "sendall")
    return has_method and not isinstance(file, io.TextIOBase)


def is_readable_stream(file: Any) -> bool:
    has_method = hasattr(file, "readinto") or hasattr(file, "recv_into") or hasattr(file, "read")
    return has_method and not isinstance(file, io.TextIOBase)


def is_seekable(file: Any) -> bool:
    """gzip always says that it is, so the stream under it is asked."""
    try:
        return bool(file.seekable()) and (not hasattr(file, "fileobj") or is_seekable(file.fileobj))
    except (AttributeError, io.UnsupportedOperation, NotImplementedError):
        return False
