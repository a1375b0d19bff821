"""A tree of each kind whose packing and unpacking grow with `n`, each by another route."""

import dataclasses
import datetime as dt

import numpy as np

import treepack


@treepack.register
@dataclasses.dataclass
class Row:
    number: int


LARGE_TREES = {
    "strings": lambda n: [f"{i:0100}" for i in range(n)],
    "words": lambda n: [f"w{i % (n // 3)}" for i in range(n)],
    "one wide string": lambda n: "aé東" * (10 * n),
    "wide strings": lambda n: [f"東京{i}" * 20 for i in range(n // 2)],
    "bytes": lambda n: [i.to_bytes(70, "little") for i in range(n)],
    "bytearrays": lambda n: [bytearray(i % 900) for i in range(n // 4)],
    "numbers": lambda n: [[*range(3 * n)], [i / 2 for i in range(3 * n)], [True, False] * n],
    "long ints": lambda n: [2**70 + i for i in range(n // 2)],
    "records": lambda n: [{"id": i, "score": i / 2} for i in range(n)],
    "uneven dicts": lambda n: [{f"k{i % 1000}": i, i: None} for i in range(n // 2)],
    "one dict": lambda n: {f"k{i}": i for i in range(n)},
    "tuple keys": lambda n: {(i, i): i for i in range(n // 2)},
    "lists": lambda n: [[i, str(i)] for i in range(n)],
    "tuples": lambda n: [(i, 0.5) for i in range(n)],
    "sets": lambda n: [set(range(n)), [frozenset({i}) for i in range(n // 4)]],
    "mixed": lambda n: [(i, None, "text", 0.5)[i % 4] for i in range(3 * n)],
    "arrays": lambda n: [np.ones(i % 5) for i in range(n // 2)],
    "strided arrays": lambda n: [np.ones(6)[::2] for _ in range(n // 4)],
    "tied arrays": lambda n: [np.ones(1) for _ in range(n // 8)] * 3,
    "one strided array": lambda n: np.ones((n, 60), "u1").T[::2],
    "scalars": lambda n: list(np.arange(n // 2, dtype="f4")),
    "objects": lambda n: [Row(i) for i in range(n // 4)],
    "dates": lambda n: [dt.date.fromordinal(1 + i % 10**6) for i in range(n // 2)],
    "shared objects": lambda n: [np.array([i], object) for i in range(n // 16)],
}
