"""What is appended comes back exactly, by index, in batches and in order."""

import dataclasses
import decimal
import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treepack
from dataset.samples import assert_holds, sample, write
from format.reader import read
from golden.cases import CASES, DECODERS, Vocabulary
from support import strategies
from support.compare import assert_same
from treepack import Dataset, PackError, UnpackError, Writer, _native


def packs(tree):
    """A few of the Windows paths that are drawn do not."""
    try:
        return bool(treepack.pack(tree))
    except PackError:
        return False


trees = strategies.trees.filter(packs)


def stored(folder, samples, **options):
    with Writer(folder, **options) as writer:
        writer.extend(samples)
    return Dataset(folder, allow_pickle=options.get("allow_pickle", False))


def grouped(samples, **options):
    group = _native.Group(1 << 30, **options)
    for it in samples:
        group.add(it)
    return group.frame(0)[0]


@pytest.mark.parametrize("compress", [None, "lz4", "zstd"])
@pytest.mark.parametrize("checksum", [False, True])
def test_every_way_of_reading(tmp_path, compress, checksum):
    options = {"shard_bytes": 20_000, "compress": compress, "checksum": checksum}
    data = Dataset(write(tmp_path, range(2000), **options))
    assert len(data) == 2000
    assert len(data.shards) > 1
    assert_holds(data, range(2000))
    assert_holds([data[it] for it in range(2000)], range(2000))
    assert_holds([data[-1], data[np.uint8(3)]], [1999, 3])
    assert_holds(data.__getitems__(np.array([5, 1999, 5, -2000])), [5, 1999, 5, 0])
    data.verify()


@strategies.quick
@given(st.lists(trees, max_size=6), st.sampled_from([None, "lz4"]))
def test_any_trees_in_one_group(trees, compress):
    assert_same(treepack.unpack(grouped(trees * 2, checksum=True, compress=compress)), trees * 2)


@pytest.mark.parametrize("compress", [None, "zstd"])
def test_every_stored_form_in_one_group_for_both_readers(compress):
    trees = [case.expected() for case in CASES if case.possible] * 2
    frame = grouped(trees, checksum=True, compress=compress)
    assert_same(treepack.unpack(frame), trees)
    assert_same(read(frame, DECODERS), trees)


def test_a_group_has_no_rows_and_is_as_small_as_the_packed_list():
    samples = [
        {"id": it, "pair": (it, it / 2), "words": ["a", "bb"][: it % 3], "x": np.arange(it % 5)}
        for it in range(2000)
    ]
    frame = grouped(samples)
    assert_same(treepack.unpack(frame), samples)
    assert b"rows" not in frame
    assert len(frame) <= len(treepack.pack(samples)) + 64


def test_large_dicts_with_unlike_keys_share_their_columns():
    samples = [{f"word {it + key}": key for key in range(40)} for it in range(300)]
    frame = grouped(samples)
    assert_same(treepack.unpack(frame), samples)
    assert len(frame) < 4 * 40 * 300


def test_keys_that_begin_alike_are_told_apart(tmp_path):
    keys = [(), ("a",), ("a", "b"), ("a",), ("a", "c"), ("ab",), (b"a",), (1,), ("a", "b"), ()]
    samples = [{"inner": dict.fromkeys(own, number)} for number, own in enumerate(keys * 2)]
    assert_same(treepack.unpack(grouped(samples)), samples)
    for number, it in enumerate(samples):
        with Writer(tmp_path, f"part-{number:02}", parts=len(samples)) as writer:
            writer.extend([it, it])
    taken = Dataset(tmp_path).take(range(0, 2 * len(samples), 2))
    assert_same(taken["inner"].unpack(), [it["inner"] for it in samples])


def test_large_samples_keep_their_place_among_small_ones(tmp_path):
    samples = [{"x": np.full(size, size)} for size in (1, 2, 500_000, 3, 9000, 9000, 4)]
    data = stored(tmp_path, samples)
    assert_same(list(data), samples)
    assert data.column("x").lengths.tolist() == [len(it["x"]) for it in samples]


def test_few_bytes_for_many_values_stay_few(tmp_path):
    samples = [[number] * 1_000_000 for number in range(8)] + [["x" * 9000] * 5000]
    data = stored(tmp_path, samples)
    assert list(data) == samples
    assert os.path.getsize(data.shards[0]) < 500_000


@pytest.mark.parametrize("kind", [str, str.encode])
def test_repeated_labels_take_about_as_little_space_as_in_one_frame(tmp_path, kind):
    labels = [kind("a photograph of a small cat"), kind("a drawing of a very large brown dog")]
    random = np.random.default_rng(0)
    rows = [{"label": labels[index]} for index in random.integers(2, size=20_000)]
    data = stored(tmp_path, rows)
    size = sum(path.stat().st_size for path in tmp_path.iterdir())
    assert size < 1.35 * len(treepack.pack(rows))

    indices = random.integers(len(rows), size=1000).tolist()
    assert list(data) == rows
    assert [data[index] for index in indices] == [rows[index] for index in indices]
    assert list(data.take(indices)["label"]) == [rows[index]["label"] for index in indices]
    assert list(data.column("label")) == [row["label"] for row in rows]


def test_a_batch_of_deduplicated_and_distinct_strings(tmp_path):
    names = ["same"] * 3000 + [f"name {number}" for number in range(3000)] + ["αβγδε" * 9] * 3000
    data = stored(tmp_path, ({"name": name} for name in names))
    for first in 0, 4000:
        indices = [first, *np.random.default_rng(0).integers(len(names), size=300).tolist()]
        assert list(data.take(indices)["name"]) == [names[index] for index in indices]
    assert list(data.column("name")) == names


@pytest.mark.parametrize("compress", [None, "zstd"])
def test_samples_that_cost_far_more_than_their_bytes_open_by_default(tmp_path, compress):
    rows = [{"rows": [{}] * 3000, "text": "long " * 400} for _ in range(300)]
    data = stored(tmp_path, rows, compress=compress)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 100_000
    assert all(row == rows[0] for row in data)
    assert list(data.take([299, 0] * 300, ["text"])["text"]) == [rows[0]["text"]] * 600


def test_ties_hold_within_a_sample_and_not_between_samples(tmp_path):
    ids, words = np.arange(4), Vocabulary(["a"])
    data = stored(tmp_path, [{"ids": ids, "labels": ids, "words": [words, words]}] * 3)
    for samples in list(data), data.__getitems__([0, 1, 1]):
        for it in samples:
            assert it["ids"] is it["labels"]
            assert it["words"][0] is it["words"][1]
        assert len({id(it["ids"]) for it in samples} | {id(it["words"][0]) for it in samples}) == 6


def test_append_copies(tmp_path):
    row = {"tokens": np.zeros(3), "large": np.zeros(0), "seen": []}
    with Writer(tmp_path) as writer:
        for step in range(4):
            row["tokens"][:] = step
            row["large"] = large = np.full(step % 2 * 100_000, step)
            row["seen"].append(step)
            writer.append(row)
            large[:] = -1
    for step, it in enumerate(Dataset(tmp_path)):
        assert {*it["tokens"], *it["large"]} == {step}
        assert it["seen"] == list(range(step + 1))


def test_changing_a_sample_changes_no_later_read(tmp_path):
    data = Dataset(write(tmp_path, range(5000)))
    data[22]["tokens"][:] = -1
    data.take([22])["tokens"].values[:] = -1
    assert_holds([data[22]], [22])
    assert not Dataset(tmp_path, copy=False)[22]["tokens"].flags.writeable


def test_a_refused_sample_leaves_the_writer_usable(tmp_path):
    deep = []
    for _ in range(511):
        deep = [deep]
    with Writer(tmp_path) as writer:
        writer.append(sample(0))
        with pytest.raises(PackError) as refusal:
            writer.append({"a": [1, print]})
        assert refusal.value.path == 'tree["a"][1]'
        with pytest.raises(PackError, match="too deep"):
            writer.append(deep)
        writer.append(sample(1))
    assert_holds(Dataset(tmp_path), [0, 1])
    assert treepack.pack(stored(tmp_path / "deep", [deep[0]])[0]) == treepack.pack(deep[0])


@dataclasses.dataclass
class Unregistered:
    x: int


def test_the_options_of_unpack(tmp_path):
    data = stored(tmp_path, [Unregistered(1), decimal.Context, "x" * 2000], allow_pickle=True)
    assert data[1] is decimal.Context
    assert Dataset(tmp_path, trusted=True)[0] == Unregistered(1)
    for index, options, cause in (
        (0, {}, "trusted"),
        (1, {}, "allow_pickle"),
        (2, {"max_size": 999}, "max_size"),
    ):
        with pytest.raises(UnpackError, match=f"{cause}.*{os.path.basename(data.shards[0])}"):
            Dataset(tmp_path, **options)[index]
    with pytest.raises(TypeError, match="trustd"):
        Dataset(tmp_path, trustd=True)


def test_wrong_indices(tmp_path):
    data = Dataset(write(tmp_path, range(3)))
    for index in 3, -4, 2**70, -(2**63):
        for read_it in data.__getitem__, lambda it: data.take([it]):
            with pytest.raises(
                IndexError, match=f"index {index} is out of range for a dataset of 3"
            ):
                read_it(index)
    for index in 1.0, "id", [0]:
        with pytest.raises(TypeError, match="integer"):
            data[index]
    with pytest.raises(TypeError, match="not a mask"):
        data.take(np.array([True, False, True]))


def test_no_samples(tmp_path):
    data = stored(tmp_path, [])
    assert (len(data), list(data), data.shards, data.take([])) == (0, [], [], {})
    assert len(data.column("id")) == 0


def test_a_list_of_shards_and_a_saved_list(tmp_path):
    data = Dataset(write(tmp_path / "folder", range(900), shard_bytes=9000))
    backwards = [it["id"] for shard in data.shards[::-1] for it in Dataset(shard)]
    assert sorted(backwards) == list(range(900)) != backwards
    assert_holds(Dataset(data.shards[::-1]), backwards)
    treepack.save(list(map(sample, range(900, 9000))), tmp_path / "list.tpk", compress="lz4")
    both = Dataset([*data.shards, tmp_path / "list.tpk"])
    assert_holds(both, range(9000))
    assert_holds(both.__getitems__([8999, 0, 900]), [8999, 0, 900])
    assert both.column("id").tolist() == list(range(9000))
    treepack.save({"id": 1}, tmp_path / "dict.tpk")
    with pytest.raises(UnpackError, match="neither a shard nor.*dict.tpk"):
        Dataset(tmp_path / "dict.tpk")


def test_a_shard_is_a_file_of_frames(tmp_path):
    (shard,) = Dataset(write(tmp_path, range(700))).shards
    with open(shard, "rb") as file:
        _, *groups, _ = treepack.iter_read(file)
    assert len(groups) > 1
    assert_holds((it for group in groups for it in group), range(700))


class Doubled(Dataset):
    def __getitem__(self, index):
        return super().__getitem__(index)["id"] * self.factor


def test_it_pickles_as_its_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = Doubled(write("train", range(5000)))
    data.factor = 2
    content = pickle.dumps(data)
    assert len(content) < 500
    monkeypatch.chdir("/")
    assert pickle.loads(content)[21] == 42
