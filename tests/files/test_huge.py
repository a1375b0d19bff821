"""Sizes past 32 bits. Run with `pytest -m huge`."""

import numpy as np
import pytest

import treepack

pytestmark = [pytest.mark.huge, pytest.mark.timeout(1800)]

STEP = 1 << 26


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "huge.tpk"
    (tmp_path / "huge.tpk").unlink(missing_ok=True)


def distinct(size):
    """Bytes in which no 8 repeat, so that an offset cut to 32 bits would show."""
    return np.arange(size // 8 + 1, dtype=np.uint64).view(np.uint8)[:size]


def assert_equal(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    for at in range(0, len(expected), STEP):
        assert np.array_equal(actual[at : at + STEP], expected[at : at + STEP])


def by_pack(tree, path):
    return treepack.unpack(treepack.pack(tree, checksum=True))


def by_save(tree, path):
    treepack.save(tree, path, checksum=True)
    return treepack.load(path)


def by_stream(tree, path):
    with open(path, "w+b") as file:
        treepack.write(tree, file)
        file.seek(0)
        return treepack.read(file)


@pytest.mark.parametrize("round_trip", [by_pack, by_save, by_stream])
def test_one_array_over_4_gib(path, round_trip):
    tree = {"array": distinct(2**32 + 12_345), "after": np.arange(5000.0)}
    result = round_trip(tree, path)
    for key, array in tree.items():
        assert_equal(result[key], array)


@pytest.mark.parametrize("round_trip", [by_pack, by_save])
def test_a_ragged_list_of_over_2_to_the_31_elements(path, round_trip):
    offsets = np.cumsum([0, *np.random.default_rng(0).integers(1, 45_000, size=100_000)])
    assert offsets[-2] > 2**31
    rows = treepack.Ragged(distinct(int(offsets[-1])), offsets).to_list()
    for actual, expected in zip(round_trip(rows, path), rows, strict=True):
        assert_equal(actual, expected)
    if round_trip is by_save:
        assert_equal(treepack.view(path)[-1], rows[-1])
        assert_equal(treepack.view(path).to_ragged().offsets, offsets)
