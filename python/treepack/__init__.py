"""Pack nested and ragged trees of arrays into one zero-copy frame, and get them back exactly."""

import importlib as _importlib
import typing as _typing

# The calls on files and streams are not left to the first use, since a `__del__` method may call
# them while the interpreter shuts down, when nothing can be imported any more.
from treepack._io.files import load, save
from treepack._io.streams import iter_read, read, write
from treepack._native import HEADER_SIZE, Blank, pack, pack_into, pack_parts, unpack
from treepack._native import __version__ as __version__
from treepack.errors import (
    BufferTooSmallError,
    PackError,
    PeerDiedError,
    ProducerError,
    TreepackError,
    UnpackError,
)

__all__ = [
    "HEADER_SIZE",
    "Array",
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
    "Shared",
    "Subscription",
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
    "save_async",
    "share",
    "unpack",
    "unpack_parts",
    "view",
    "write",
]

# The other names are imported at their first use, which keeps `import treepack` fast. Type checkers
# read the first branch, and must not see `__getattr__`: they would accept any misspelled name.
if _typing.TYPE_CHECKING:
    from treepack import codec
    from treepack import cuda as cuda
    from treepack import msgpack as msgpack
    from treepack import torch as torch
    from treepack._executor import Executor
    from treepack._saving import save_async
    from treepack._types.expected.arrays import Array
    from treepack._types.registry import register
    from treepack.channel import Channel
    from treepack.channel._broadcast import Broadcast, Subscription
    from treepack.channel._shared import Shared, share
    from treepack.codec import frame_size, unpack_parts, view
    from treepack.codec._view import View
    from treepack.dataset import Dataset, Writer
    from treepack.packed import Packed
    from treepack.ragged import Ragged
else:
    _LAZY_SUBMODULES = "codec", "cuda", "msgpack", "torch"
    # Each lazy name, and the module that defines it.
    _LAZY_NAMES = {
        "Array": "_types.expected.arrays",
        "Executor": "_executor",
        "save_async": "_saving",
        "Channel": "channel",
        "Broadcast": "channel._broadcast",
        "Subscription": "channel._broadcast",
        "Shared": "channel._shared",
        "share": "channel._shared",
        "frame_size": "codec",
        "unpack_parts": "codec",
        "view": "codec",
        "View": "codec._view",
        "Dataset": "dataset",
        "Writer": "dataset",
        "Packed": "packed",
        "Ragged": "ragged",
        "register": "_types.registry",
    }

    def __getattr__(name: str) -> object:
        if name in _LAZY_SUBMODULES:
            return _import(name)
        if name not in _LAZY_NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(_import(_LAZY_NAMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

    def _import(path: str) -> object:
        """Import a module of treepack, after each package above it.

        Python locks a submodule before its package. That can deadlock with another thread that is
        importing the package, if the package imports the submodule.
        """
        name = __name__
        for step in path.split("."):
            name += f".{step}"
            module = _importlib.import_module(name)
        return module
