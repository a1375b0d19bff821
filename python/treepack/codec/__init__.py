"""Trees to frames and back: `codec.unpack(codec.pack(tree))`."""

import numpy as np

# The native functions are exported directly. A Python wrapper would slow a small message by 10%.
from treepack._native import HEADER_SIZE, pack, pack_into, pack_parts, unpack
from treepack.codec._parts import frame_size, unpack_parts
from treepack.codec._view import view

__all__ = [
    "HEADER_SIZE",
    "frame_size",
    "pack",
    "pack_into",
    "pack_parts",
    "unpack",
    "unpack_parts",
    "view",
]

# A round trip now loads the codec's machine code and allocates its buffers, so that a server's
# first request does not wait for that. Each common kind of value has code of its own.
_TYPICAL = {
    "name": "a first message",
    "scalars": {"count": 1000, "rate": 0.5, "flag": True, "none": None},
    "list": ["a", 1],
    "vector": np.zeros(256, np.int32),
    "matrix": np.zeros((2, 128), np.float32),
}
unpack(pack(_TYPICAL))
del _TYPICAL
