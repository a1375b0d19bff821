"""Calling the libraries that read other formats."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType

from treepack.errors import TreepackError, UnpackError


def need(name: str, extra: str = "convert") -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ImportError(f"reading it needs {name}: pip install 'treepack[{extra}]'") from None


@contextlib.contextmanager
def reading(what: str, detail: Callable[[], str] = str) -> Iterator[None]:
    """The libraries raise errors of many types on a damaged file. `detail` adds to our message."""
    try:
        yield
    except (TreepackError, ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:
        raise UnpackError(f"{what} is truncated or damaged{detail()} ({error})") from None
