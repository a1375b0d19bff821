"""Time must be smooth in a tree's size, although the stored form changes at several thresholds.

Each sweep reports its greatest step between neighbouring sizes. A rise counts as far as it exceeds
the rise in size. A fall counts in full, since it shows that the smaller tree had the slower form.
"""

import collections
import dataclasses
import gc
import itertools
import time
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import PurePosixPath
from uuid import UUID

import numpy as np
import pytest

import treepack
from benchmarks.everyday import Detection, Mention, Speaker
from benchmarks.harness import duration
from benchmarks.messages import Heartbeat, tool_call

MAX_STEP = 1.5
ROUNDS, TURN_SECONDS = 15, 0.001
# The counts and lengths at which the encoder changes form or a cache of the decoder stops applying.
# Thresholds on a container's size in bytes fall between the other points, which are 20% apart.
THRESHOLDS = 8, 12, 16, 24, 32, 64, 128, 256, 1024, 2048, 4096, 16 << 10, 32 << 10


def sizes_up_to(largest):
    spread = np.geomspace(1, largest, int(np.log(largest) / np.log(1.2)) + 2).round().astype(int)
    near = [threshold + offset for threshold in THRESHOLDS for offset in (-1, 0, 1)]
    return sorted({size for size in [*spread.tolist(), *near] if size <= largest})


def list_of(make_item):
    return lambda count: {"id": 7, "items": [make_item(index) for index in range(count)]}


def dict_of(make_value):
    return lambda count: {f"key{index}": make_value(index) for index in range(count)}


def unlike_value(index):
    return (f"word{index}", 1000 + index, None, index / 8, [index], {"id": index})[index % 6]


def small_dict(index):
    return {"id": index, "name": f"user{index}", "score": index / 8}


def nested(wrap):
    def build(levels):
        tree = 0
        for _ in range(levels):
            tree = wrap(tree)
        return tree

    return build


def new_dataclass(name, width):
    fields = [(f"field{index}", int, 0) for index in range(width)]
    return treepack.register(dataclasses.make_dataclass(name, fields))


def one_of_each_class(count):
    return [new_dataclass(f"Class{index}Of{count}", 2)(1, 2) for index in range(count)]


# Name -> (a function from a size to a tree, the largest size).
SWEEPS = {
    "keys_of_floats": (dict_of(lambda index: index / 8), 2500),
    "keys_of_dicts": (dict_of(small_dict), 1200),
    "keys_of_mixed": (dict_of(unlike_value), 2500),
    "ints": (list_of(lambda index: 1000 + index * 7), 2500),
    "floats": (list_of(lambda index: index / 8), 2500),
    "strings": (list_of(lambda index: f"word{index}"), 2500),
    "dicts": (list_of(small_dict), 1200),
    "records": (list_of(lambda index: Mention(index, index + 3, "ORG", index / 8)), 1200),
    "arrays": (list_of(lambda index: np.full(4, index)), 300),
    "mixed": (list_of(unlike_value), 5000),
    "tuple_items": (lambda count: tuple(map(unlike_value, range(count))), 1200),
    "set_members": (lambda count: {"ids": set(range(1000, 1000 + count))}, 1200),
    "levels_of_lists": (nested(lambda child: [child]), 512),
    "levels_of_dicts": (nested(lambda child: {"id": 7, "child": child}), 512),
    "fields": (lambda width: new_dataclass(f"Full{width}", width)(*range(1, width + 1)), 1200),
    "fields_with_one_set": (lambda width: new_dataclass(f"Sparse{width}", width)(1), 1200),
    "classes": (one_of_each_class, 40),
    "string_length": (lambda length: {"id": 7, "text": "x" * length}, 70_000),
    "wide_string_length": (lambda length: {"id": 7, "text": "語" * length}, 70_000),
    "bytes_length": (lambda length: {"id": 7, "data": bytes(length)}, 70_000),
    "key_length": (lambda length: {"id": 7, "x" * length: 1}, 20_000),
    "length_of_four_strings": (lambda length: [letter * length for letter in "abcd"], 20_000),
    "array_length": (lambda length: {"id": 7, "data": np.ones(length, "u1")}, 70_000),
}

ADDED_VALUES = {
    "int over 64 bits": 1 << 70,
    "accented str": "déjà vu",
    "bytes": b"digest",
    "bytearray": bytearray(b"digest"),
    "tuple": (1, 2),
    "set": {1, 2},
    "frozenset": frozenset("ab"),
    "dict with int keys": {1: 0.5, 2: 0.25},
    "dict with tuple keys": {(1, 2): 0.5},
    "complex": 1 + 2j,
    "range": range(10),
    "date": date(2026, 1, 1),
    "datetime": datetime(2026, 1, 1, 6, tzinfo=UTC),
    "timedelta": timedelta(seconds=90),
    "Decimal": Decimal("19.99"),
    "UUID": UUID(int=1 << 100),
    "path": PurePosixPath("/data"),
    "OrderedDict": collections.OrderedDict(a=1),
    "deque": collections.deque([1, 2]),
    "enum": Speaker.USER,
    "dataclass": Mention(0, 3, "ORG", 0.5),
    "named tuple": Detection(0.1, 0.2, 0.3, 0.4, 5),
    "Struct": Heartbeat(3, 0.42, healthy=True),
    "array": np.ones(4, "f4"),
    "NumPy scalar": np.float32(0.5),
}


@pytest.fixture(autouse=True)
def registered_classes_and_frozen_heap():
    for cls in Detection, Heartbeat, Mention, Speaker:
        treepack.register(cls)
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


def round_trip_seconds(trees):
    """The least time for each of `trees`, a dict. `race.time` is too slow for so many points."""

    def seconds(tree, repeats):
        pack, unpack = treepack.pack, treepack.unpack
        unpack(pack(tree))
        start = time.perf_counter()
        for _ in itertools.repeat(None, repeats):
            unpack(pack(tree))
        return (time.perf_counter() - start) / repeats

    least = {name: seconds(tree, 3) for name, tree in trees.items()}
    for _ in range(ROUNDS):
        for name, tree in trees.items():
            least[name] = min(least[name], seconds(tree, 1 + int(TURN_SECONDS / least[name])))
    return least


@pytest.mark.parametrize("name", SWEEPS)
def test_sweep(race, name):
    build, largest = SWEEPS[name]
    seconds = round_trip_seconds({size: build(size) for size in sizes_up_to(largest)})
    steps = {}
    for smaller, larger in itertools.pairwise(seconds):
        rise = seconds[larger] / seconds[smaller]
        label = " to ".join(f"{size} ({duration(seconds[size])})" for size in (smaller, larger))
        steps[label] = max(rise * smaller / larger, 1 / rise)
    report_steps(race, steps)


def test_one_value_added(race):
    trees = {name: tool_call() | {"added": value} for name, value in ADDED_VALUES.items()}
    seconds = round_trip_seconds({"nothing": tool_call(), **trees})
    race.note(f"the message alone: {duration(seconds['nothing'])}")
    report_steps(race, {name: seconds[name] / seconds["nothing"] for name in trees})


def report_steps(race, steps):
    """Record the greatest step, and list any others that are over the bound."""
    greatest, *others = sorted(steps, key=steps.get, reverse=True)
    race.figure(f"greatest step, {greatest}", steps[greatest], "x", at_most=MAX_STEP)
    for label in others:
        if steps[label] > MAX_STEP:
            race.note(f"also {label}: {steps[label]:.2f}x")
