"""Pack nested and ragged trees of arrays into one zero-copy frame, and get them back exactly."""

import importlib as _importlib
import typing as _typing

from treepack import codec
from treepack._io.files import load, save
from treepack._io.streams import iter_read, read, write
from treepack._native import Blank
from treepack._native import __version__ as __version__
from treepack.channel import Channel
from treepack.channel._broadcast import Broadcast
from treepack.channel._shared import share
from treepack.codec import (
    HEADER_SIZE,
    frame_size,
    pack,
    pack_into,
    pack_parts,
    unpack,
    unpack_parts,
    view,
)
from treepack.codec._view import View
from treepack.errors import (
    BufferTooSmallError,
    PackError,
    PeerDiedError,
    ProducerError,
    TreepackError,
    UnpackError,
)
from treepack.packed import Packed
from treepack.ragged import Ragged
from treepack.registry import register

if _typing.TYPE_CHECKING:
    from treepack._executor import Executor
    from treepack.dataset import Dataset, Writer

__all__ = [
    "HEADER_SIZE",
    "Blank",
    "Broadcast",
    "BufferTooSmallError",
    "Channel",
    "Dataset",
    "Executor",
    "PackError",
    "Packed",
    "PeerDiedError",
    "ProducerError",
    "Ragged",
    "TreepackError",
    "UnpackError",
    "View",
    "Writer",
    "codec",
    "frame_size",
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
    "unpack_parts",
    "view",
    "write",
]


def __getattr__(name: str) -> _typing.Any:
    """What needs an extra, or takes long to import, is imported when it is first used."""
    if name == "Executor":
        return _importlib.import_module(f"{__name__}._executor").Executor
    if name in ("Dataset", "Writer"):
        return getattr(_importlib.import_module(f"{__name__}.dataset"), name)
    if name in ("cuda", "dataset", "msgpack", "torch"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
