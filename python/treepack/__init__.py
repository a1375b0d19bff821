"""Pack nested and ragged trees of arrays into one zero-copy frame, and get them back exactly."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from treepack import codec
from treepack._native import __version__ as __version__
from treepack.channel import Channel
from treepack.channel._shared import share
from treepack.codec import pack, pack_into, pack_parts, unpack, view
from treepack.codec._view import View
from treepack.errors import (
    BufferTooSmallError,
    PackError,
    PeerDiedError,
    ProducerError,
    TreepackError,
    UnpackError,
)
from treepack.files import load, save
from treepack.packed import Packed
from treepack.ragged import Ragged
from treepack.registry import register
from treepack.streams import iter_read, read, write

__all__ = [
    "BufferTooSmallError",
    "Channel",
    "PackError",
    "Packed",
    "PeerDiedError",
    "ProducerError",
    "Ragged",
    "TreepackError",
    "UnpackError",
    "View",
    "codec",
    "iter_read",
    "load",
    "pack",
    "pack_into",
    "pack_parts",
    "read",
    "register",
    "save",
    "share",
    "unpack",
    "view",
    "write",
]


def __getattr__(name: str) -> _ModuleType:
    """Modules that need an extra are imported when they are first used."""
    if name in ("cuda", "msgpack", "torch"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
