"""Staging for trees that hold CUDA arrays. Importing this touches no library and no driver."""

from treepack.cuda._future import pack_async
from treepack.cuda._settings import configure, pinned_buffer

__all__ = ["configure", "pack_async", "pinned_buffer"]
