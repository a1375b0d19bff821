"""Copying a tree's CUDA arrays to and from frames. Importing this loads no library and no driver.

A frame in pinned (page-locked) memory is copied directly. Any other frame is *staged*: its bytes
pass through a few reusable blocks of pinned memory. A *download* copies from a device into a frame,
and an *upload* from a frame to a device.
"""

from treepack.cuda._future import pack_async
from treepack.cuda._settings import configure, pinned_buffer

__all__ = ["configure", "pack_async", "pinned_buffer"]
