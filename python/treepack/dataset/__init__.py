"""Datasets: folders of shards, written once and read in any order.

The terms that these modules use, from the largest thing to the smallest:

- A *part* is what the `Writer` of one name contributes. Its *manifest* lists its shards.
- An *attempt* is one run of such a `Writer`. A *marker* file exists while it is unfinished.
- A *shard* is one file: a head, groups and an index, each of which is a frame.
- A *group* is a list of consecutive samples. A *row* is one sample.
"""

from treepack.dataset._reader import Dataset
from treepack.dataset._writer import Writer

__all__ = ["Dataset", "Writer"]
