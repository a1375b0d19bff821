"""Calls, failing ones included, leave memory and reference counts flat."""

import contextlib
import datetime
import gc
import sys

import numpy as np
import pytest

from support.memory import MB, linux_only, peak_growth
from support.strategies import Box, object_array
from treepack import TreepackError, pack, pack_into, pack_parts, register, unpack, view


class Failing:
    def __init__(self, divisor):
        self.divisor = divisor


register(Failing, encode=lambda failing: 1 // failing.divisor, decode=lambda state: 1 / state)

ARRAY, KEY, BAD = np.arange(4, dtype="f4"), "a key", object()
STRUCTURED = np.zeros(2, "i2,f8")
SMALL = {KEY: [1000, 2.5, "text"], "array": ARRAY}
RICH = SMALL | {
    "rows": [{KEY: index, "word": "ab"[index % 2], "array": ARRAY[:index]} for index in range(3)],
    "mixed": [None, True, 2**70, b"b", bytearray(b"c"), (1, KEY), {KEY}, np.float32(1), ARRAY],
    "custom": [Box(KEY), datetime.date.min, object_array([KEY]), STRUCTURED, ARRAY[::2]],
}
FRAME, BUFFER = pack(RICH), bytearray(10_000)
LOOP = object_array([RICH, None])
LOOP[1] = LOOP
DAMAGED = pack([RICH, "BROKEN"]).replace(b"BROKEN", b"\xff" * 6)
UNDECODABLE = pack([RICH, Failing(2)])
CALLS = {
    "pack": lambda: pack(RICH),
    "pack_into": lambda: pack_into(RICH, BUFFER),
    "pack_parts": lambda: pack_parts(RICH),
    "compressed": lambda: unpack(pack(RICH, compress="zstd", checksum=True)),
    "unpack": lambda: unpack(FRAME),
    "copy": lambda: unpack(FRAME, copy=True),
    "view": lambda: view(FRAME)["rows"][1].unpack(),
    "column": lambda: view(FRAME)["rows"].column("array"),
    "verify": lambda: view(FRAME).verify(),
    "refused": lambda: pack([RICH, {KEY: BAD}]),
    "cycle": lambda: pack(LOOP),
    "failing encode": lambda: pack([RICH, Failing(0)]),
    "small buffer": lambda: pack_into(RICH, bytearray(8)),
    "damaged": lambda: unpack(DAMAGED),
    "failing decode": lambda: unpack(UNDECODABLE),
    "too large": lambda: unpack(FRAME, max_size=3000),
}
WATCHED = [ARRAY, ARRAY.dtype, STRUCTURED.dtype, KEY, BAD, RICH, FRAME, DAMAGED, UNDECODABLE]
WATCHED += [BUFFER, Box, Failing, np.ndarray, np.float32, None, True, False, (), 0, 1]


def repeat(call, count):
    for _ in range(count):
        with contextlib.suppress(TreepackError):
            call()


def counts():
    gc.collect()
    return np.array([sys.getallocatedblocks(), *map(sys.getrefcount, WATCHED)])


@pytest.mark.parametrize("name", CALLS)
def test_objects_and_reference_counts_stay_flat(name):
    repeat(CALLS[name], 200)
    before = counts()
    repeat(CALLS[name], 1000)
    # A leak is at least one a call; the interpreter's own caches move by a few.
    assert abs(counts() - before).max() < 300


@linux_only
@pytest.mark.parametrize("name", CALLS)
def test_native_memory_stays_flat(name):
    repeat(CALLS[name], 200)
    assert peak_growth(lambda: repeat(CALLS[name], 3000)) < MB / 2


@linux_only
def test_a_million_calls():
    frame = pack(SMALL)
    truncated, refused = frame[:-1], [ARRAY, lambda: 0]
    calls = [lambda: pack(SMALL), lambda: unpack(frame)] * 4
    calls += [lambda: unpack(truncated), lambda: pack(refused)]

    def run(count):
        for call in calls:
            repeat(call, count)

    run(1000)
    before = counts()
    assert peak_growth(lambda: run(100_000)) < MB
    assert abs(counts() - before).max() < 300
