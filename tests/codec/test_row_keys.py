"""The keys of dicts in rows, and the reader's cache of them."""

import tracemalloc

import pytest

from support.compare import assert_same
from support.roundtrip import round_trip
from support.rows import add_many, around
from treepack import UnpackError, pack, unpack


@pytest.mark.parametrize(("keys", "key_size", "sets"), [(16, 14, 8000), (256, 60, 400)])
def test_the_cache_of_keys_stays_bounded(keys, key_size, sets):
    """Keeping every set of keys would take over 12 MB."""
    names = [f"{index:03}".ljust(key_size, "x") for index in range(keys - 1)]
    frames = [pack(dict.fromkeys([*names, f"set{index}"])) for index in range(sets)]
    tracemalloc.start()
    try:
        for frame in frames:
            # Keys are cached once they recur.
            unpack(frame), unpack(frame)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 6_000_000


@pytest.mark.parametrize("count", [1, 3, *around(16, 256, 1024)])
def test_changing_a_returned_dict_does_not_affect_the_next(count):
    tree = {f"key{index}": [index] if index % 2 else index for index in range(count)}
    frame = pack(tree)
    for change in [dict.clear, dict.popitem, add_many, lambda found: found.update(key0="x")] * 3:
        result = unpack(frame)
        assert_same(result, tree)
        change(result)


def test_keys_that_compare_equal_are_cached_apart():
    for key in 1, True, 1.0, "1", b"1", 0, False, 0.0, -0.0:
        for _ in range(3):
            round_trip({key: None, "other": None})


@pytest.mark.parametrize("twin", [1, 255, 256, 298])
def test_a_repeated_key_in_a_wide_dict_is_refused(twin):
    frame = pack({f"k{index:03}": index for index in range(300)})
    for _ in range(3):
        unpack(frame)
        with pytest.raises(UnpackError, match="damaged"):
            unpack(frame.replace(b"k299", b"k%03d" % twin))


def test_long_keys_come_back_at_every_total_size():
    for count in 1, 7, 8, 9, 200:
        round_trip({f"{index:03}".ljust(16_000, "x"): [index] for index in range(count)})
