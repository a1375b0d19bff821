"""Turn English text into BERT pre-training features, and pack them beside msgpack.

Run with `make demo`. The text is the language reference that ships with Python.
"""

import itertools
import re
import statistics
import timeit
from pydoc_data.topics import topics

import msgpack_numpy
import numpy as np

from treepack import codec

CLS, SEP, MASK = range(3)
MAX_SENTENCE = 62
# As in BERT's data preparation, each pair of sentences is masked in several ways.
MASKINGS = 2


def sentences():
    """Each sentence of the text as token ids, numbered in order of first use."""
    ids = {"[CLS]": CLS, "[SEP]": SEP, "[MASK]": MASK}
    for sentence in re.split(r"(?<=[.?!])\s+", " ".join(topics.values()).lower()):
        if words := re.findall(r"\w+|[.,;:?!]", sentence)[:MAX_SENTENCE]:
            yield [ids.setdefault(word, len(ids)) for word in words]


def features():
    """Five lists, each with one variable-length array for each example."""
    rng = np.random.default_rng(0)
    text = list(sentences())
    examples = []
    for first, second in MASKINGS * list(itertools.pairwise(text)):
        tokens = np.array([CLS, *first, SEP, *second, SEP], np.int32)
        segments = (np.arange(len(tokens)) >= len(first) + 2).astype(np.int32)
        count = max(1, len(tokens) * 15 // 100)
        positions = np.sort(rng.choice(np.flatnonzero(tokens > MASK), count, replace=False))
        labels = tokens[positions]
        tokens[positions] = MASK
        weights = np.ones(count, np.float32)
        examples.append((tokens, segments, positions.astype(np.int32), labels, weights))
    return [list(column) for column in zip(*examples, strict=True)]


def check(tree, frame):
    """Unpack the frame, and check that every array is equal and lies in the frame's memory."""
    memory = np.frombuffer(frame, np.uint8)
    for column, restored in zip(tree, codec.unpack(frame), strict=True):
        assert type(restored) is list
        for array, view in zip(column, restored, strict=True):
            np.testing.assert_array_equal(view, array, strict=True)
            assert np.shares_memory(view, memory)


def measure(name, tree, pack, unpack):
    """Print one row of the table, and return the round trip's time."""
    data = pack(tree)
    packing, unpacking = (
        1000 * statistics.median(timeit.repeat(call, "gc.enable()", number=1, repeat=9))
        for call in (lambda: pack(tree), lambda: unpack(data))
    )
    print(f"{name:<10}{packing:>9.2f} ms{unpacking:>9.2f} ms{len(data):>12,} B")
    return packing + unpacking


def main():
    tree = features()
    tokens, arrays = sum(map(len, tree[0])), sum(map(len, tree))
    print(f"{len(tree[0]):,} sentence pairs: {tokens:,} tokens, {arrays:,} arrays in 5 lists")
    check(tree, codec.pack(tree))
    print("Every array came back equal, as a view of the frame.\n")

    print(f"{'pack':>22}{'unpack':>12}{'size':>14}")
    ours = measure("treepack", tree, codec.pack, codec.unpack)
    theirs = measure("msgpack", tree, msgpack_numpy.packb, msgpack_numpy.unpackb)
    print(f"\ntreepack's round trip is {theirs / ours:.1f} times as fast.")


if __name__ == "__main__":
    main()
