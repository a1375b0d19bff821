"""Frames that an earlier treepack wrote, which every later one must read. They never change."""
