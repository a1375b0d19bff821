"""The datasets and logs that a release stored open whole, and in the same order."""

import pytest

import treepack
from golden.store_cases import FOLDER, STORES, log, numbered, saved_list, unusual
from support.compare import assert_same


def test_layout_1_keeps_its_parts_in_the_order_of_code_points():
    parts = numbered()
    expected = [*parts["part-1"], *parts["part-10"], *parts["part-2"]]
    assert list(treepack.Dataset(FOLDER / "numbered_1")) == expected


def test_unusual_samples():
    *samples, pickled = treepack.Dataset(FOLDER / "unusual_1", allow_pickle=True)
    assert_same(samples, unusual()[:-1])
    assert samples[1]["x"] is samples[1]["again"]
    assert pickled == unusual()[-1]


def test_an_unfinished_part():
    with pytest.raises(treepack.UnpackError, match="has not finished"):
        treepack.Dataset(FOLDER / "unfinished_1")
    assert_same(list(treepack.Dataset(FOLDER / "unfinished_1", partial=True)), log())


def test_a_saved_list():
    assert_same(treepack.load(FOLDER / "list.tpk"), saved_list())
    assert_same(list(treepack.Dataset(FOLDER / "list.tpk")), saved_list())


def test_a_log():
    with open(FOLDER / "log.tpk", "rb") as file:
        assert_same(list(treepack.iter_read(file)), log())


def test_every_store_has_a_case():
    assert {path.name for path in FOLDER.iterdir()} == STORES.keys()
