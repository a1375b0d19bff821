"""Trees to frames and back: `codec.unpack(codec.pack(tree))`."""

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
