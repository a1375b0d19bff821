"""Group ragged rows by length on a Dask cluster, sending each shard as one frame.

Needs the dask extra. It starts two workers on this machine; to use a real cluster, give `Client`
the scheduler's address. The text is the language reference that ships with Python.
"""

import zlib
from pydoc_data.topics import topics

import numpy as np
from distributed import Client, LocalCluster

from treepack import Packed, Ragged

SHARDS = 4
# Lines are grouped by their number of words, up to each of these.
LIMITS = (4, 8, 12, 1000)


def tokenize(lines):
    """One list of rows for each group. A row is a line's words, hashed."""
    groups = [[] for _ in LIMITS]
    for line in lines:
        row = np.array([zlib.crc32(word.encode()) for word in line.split()], np.uint32)
        groups[np.searchsorted(LIMITS, len(row))].append(row)
    return Packed(groups)


def gather(group, shards):
    """One group's rows from every shard. A view leaves the other groups undecoded."""
    rows = [row for shard in shards for row in shard.view()[group].unpack()]
    return Packed(Ragged.from_arrays(rows))


def main():
    lines = [line for text in topics.values() for line in text.splitlines() if line.strip()]
    with (
        LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        shards = client.map(tokenize, [lines[n::SHARDS] for n in range(SHARDS)])
        groups = client.gather(client.map(gather, range(len(LIMITS)), shards=shards))
    counts = []
    for limit, packed in zip(LIMITS, groups, strict=True):
        padded, mask = packed.unpack().to_padded()
        counts.append(len(padded))
        print(f"up to {limit:>4} words: {len(padded):>5} lines, {1 - mask.mean():.0%} padding")
    print(f"{sum(counts):,} of {len(lines):,} lines arrived")


if __name__ == "__main__":
    main()
