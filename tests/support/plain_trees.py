"""Seeded random trees of the types that msgpack has too, for comparing sizes with it."""

import itertools
import random

import msgpack

import treepack

MAX_BYTES_OVER_MSGPACK = 48

_SCALARS = (
    lambda rng: rng.choice([None, False, True]),
    lambda rng: rng.randrange(-32, 128),
    lambda rng: rng.getrandbits(rng.randrange(1, 64)) * rng.choice([1, 1, -1]),
    lambda rng: rng.random(),
    lambda rng: _text(rng, "abcdefgh "),
    lambda rng: _text(rng, rng.choice(["abcdé", "abcd語", "言語", "abcdefgh🙂"])),
    lambda rng: rng.randbytes(_length(rng)),
)


def _length(rng):
    return rng.randrange(rng.choice([3, 6, 6, 20, 40, 300]))


def _text(rng, letters):
    return "".join(rng.choices(letters, k=_length(rng)))


def _maker(rng, levels, max_scalars):
    """A function that makes values of one random shape, so that a list's items can be alike."""
    kind = rng.choice(["scalar", "like", "unlike", "record", "mapping"]) if levels else "scalar"
    if kind == "scalar":
        return rng.choice(_SCALARS)
    count = min(_length(rng), max_scalars)
    if kind in ("like", "mapping"):
        make = _maker(rng, rng.randrange(levels), max_scalars // max(count, 1))
        if kind == "like":
            return lambda rng: [make(rng) for _ in range(count)]
        return lambda rng: {f"k{rng.randrange(999)}": make(rng) for _ in range(count)}
    count %= 12
    makers = [_maker(rng, rng.randrange(levels), max_scalars // count) for _ in range(count)]
    if kind == "unlike":
        return lambda rng: [make(rng) for make in makers]
    return lambda rng: {f"field{index}": make(rng) for index, make in enumerate(makers)}


def small_plain_trees(count):
    """`count` trees that each take at most 1 kB as msgpack."""
    rng = random.Random(0)
    trees = (_maker(rng, 3, 1000)(rng) for _ in itertools.count())
    return itertools.islice((tree for tree in trees if len(msgpack.packb(tree)) <= 1000), count)


def bytes_over_msgpack(tree):
    return len(treepack.pack(tree)) - len(msgpack.packb(tree))
