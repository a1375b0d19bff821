"""Datasets: folders of shards, written once and read in any order."""

from treepack.dataset._reader import Dataset
from treepack.dataset._writer import Writer

__all__ = ["Dataset", "Writer"]
