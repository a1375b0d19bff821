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
# first request does not wait for that.
unpack(pack({"id": [1, 0.5], "data": np.zeros(1)}))
