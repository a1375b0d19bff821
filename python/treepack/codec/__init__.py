"""Trees to frames and back: `codec.unpack(codec.pack(tree))`."""

# Not wrapped: a Python call would add a tenth to the time of a small message.
from treepack._native import pack, pack_into, pack_parts, unpack
from treepack.codec._view import view

__all__ = ["pack", "pack_into", "pack_parts", "unpack", "view"]
