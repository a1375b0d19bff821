"""`convert` to safetensors and `.npz`, read back by those formats' own libraries."""

import dataclasses
import os

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import treepack
from support.compare import assert_same

READERS = {".safetensors": safetensors.numpy.load_file, ".npz": lambda path: dict(np.load(path))}
each_target = pytest.mark.parametrize("suffix", READERS)


@dataclasses.dataclass
class Layer:
    weight: np.ndarray


@each_target
@pytest.mark.parametrize("options", [{}, {"compress": "zstd", "checksum": True}])
def test_nested_names_are_joined_with_dots(cli, suffix, options):
    weight, rows = (
        np.arange(6.0).reshape(2, 3),
        treepack.Ragged(np.arange(3, dtype="i1"), [0, 1, 3]),
    )
    tree = {"layers": [Layer(weight.T), {"名": weight[:0]}], 7: rows, "file": 3, "on": np.True_}
    treepack.save(tree, "in.tpk", **options)
    outcome = cli("convert", "in.tpk", target := f"out{suffix.upper()}")
    assert (outcome.status, outcome.err) == (0, "") and "6 arrays" in outcome.out
    expected = {
        "7.offsets": rows.offsets,
        "7.values": rows.values,
        "file": np.array(3),
        "layers.0.weight": weight.T,
        "layers.1.名": weight[:0],
        "on": np.array(True),
    }
    assert_same(dict(sorted(READERS[suffix](target).items())), expected)


@each_target
def test_a_lone_array_in_either_byte_order(cli, suffix):
    np.save("in.npy", np.arange(3, dtype=">i4"))
    assert cli("convert", "in.npy", f"out{suffix}").status == 0
    assert READERS[suffix](f"out{suffix}")["arr_0"].tolist() == [0, 1, 2]


@pytest.mark.skipif(safetensors.__version__.startswith("0.4."), reason="it has no complex64")
def test_safetensors_there_and_back(cli):
    dtypes = ["?", "u1", "i2", "f2", "f8", "c8", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    tree = {f"t{at}": np.arange(3).astype(dtype) for at, dtype in enumerate(dtypes)}
    tree["__metadata__"] = {"format": "pt"}
    treepack.save(tree, "in.tpk")
    assert cli("convert", "in.tpk", "out.safetensors").status == 0
    assert cli("convert", "--metadata", "out.safetensors", "back.tpk").status == 0
    assert_same(treepack.load("back.tpk"), tree)


@each_target
@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"a": [1, "text"]}, 'tree["a"][1]: the target holds only arrays and numbers'),
        ({"a": None}, "this is None"),
        ({"a": {}}, 'tree["a"]: an empty container'),
        ({"a": 2**70}, 'tree["a"]: only a pickle'),
        ({"a": np.ma.array([1])}, "MaskedArray"),
        ({"a": {"b": 1}, "a.b": 2}, 'is that of tree["a"]["b"] too'),
        ({"a": {(1, 2): 1}}, 'tree["a"]: a key must be'),
        ({"a\0": 1}, "a character that cannot be stored"),
        ({"a": np.zeros(1, ml_dtypes.int4)}, "has no dtype int4"),
        ({"a": print}, "was pickled"),
    ],
)
def test_what_the_target_cannot_hold_is_refused(cli, suffix, tree, message):
    treepack.save(tree, "in.tpk", allow_pickle=True)
    outcome = cli("convert", "in.tpk", f"out{suffix}")
    assert outcome.status == 1 and message in outcome.err
    assert os.listdir() == ["in.tpk"]


def test_a_flipped_bit_is_not_exported(cli, tmp_path):
    frame = bytearray(treepack.pack({"a": np.zeros(999)}, checksum=True))
    frame[-200] ^= 1
    (tmp_path / "in.tpk").write_bytes(frame)
    assert "checksum" in cli("convert", "in.tpk", "out.npz").err


def test_options_of_frames_are_refused(cli):
    treepack.save([1], "in.tpk")
    assert cli("convert", "--checksum", "in.tpk", "out.npz").status == 2
    assert cli("convert", "--no-checksum", "in.tpk", "out.npz").status == 0


def refusal(cli, tree, target):
    treepack.save(tree, "in.tpk")
    status, out, err = cli("convert", "in.tpk", target)
    assert (status, out, err.count("\n"), os.listdir()) == (1, "", 1, ["in.tpk"])
    return err


@pytest.mark.parametrize("name", ["../../up", "a/../../b", "/etc/a", "..\\up", "a\\b", "C:a"])
def test_npz_names_stay_inside_the_archive(cli, name):
    assert "is absolute, or has a .. or a backslash" in refusal(cli, {name: 1}, "out.npz")
    assert cli("convert", "in.tpk", "out.safetensors").status == 0
    assert safetensors.numpy.load_file("out.safetensors") == {name: 1}


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        ({"": {"": {"/up": 1}}}, "is absolute, or has a .."),
        ({"é" * 32_766: 1}, "its name takes 65,536 bytes"),
        ({"a": 1, "a.npy": 2}, 'tree["a.npy"]: numpy.load would give tree["a"]'),
        ({"a": np.ones(1, [(f"field {at}", "f4") for at in range(900)])}, "too many fields"),
        ({"a": np.ones(1, ml_dtypes.float8_e5m2)}, "has no dtype float8_e5m2"),
    ],
)
def test_what_numpy_would_not_open_is_refused(cli, tree, cause):
    assert cause in refusal(cli, tree, "out.npz")


@each_target
def test_odd_names_that_are_safe(cli, suffix):
    names = ["", "..", "dense/kernel:0", "a..b/c", "a\n\x1b", "dir/", "b.npy", "k" * 65_531]
    tree = {name: np.array(at) for at, name in enumerate(sorted(names))}
    treepack.save(tree, "in.tpk")
    assert cli("convert", "in.tpk", f"out{suffix}").status == 0
    assert_same(dict(sorted(READERS[suffix](f"out{suffix}").items())), tree)


def test_the_largest_safetensors_header(cli):
    note = "n" * (100_000_000 - len('{"__metadata__":{"a":""}}'))
    too_long = {"__metadata__": {"a": note + "n"}}
    assert "a header of 100,000,008 bytes" in refusal(cli, too_long, "out.safetensors")
    treepack.save({"__metadata__": {"a": note}}, "in.tpk")
    assert cli("convert", "in.tpk", "out.safetensors").status == 0
    with safetensors.safe_open("out.safetensors", "numpy") as file:
        assert len(file.metadata()["a"]) == len(note)


def test_metadata_that_safetensors_would_not_open_is_refused(cli):
    tree = {"__metadata__": {"a": "\ud800"}}
    assert "cannot be stored" in refusal(cli, tree, "out.safetensors")


def test_safetensors_keep_their_metadata(cli):
    safetensors.numpy.save_file({"a": np.ones(1)}, "in.safetensors", metadata={"by": "東"})
    assert cli("convert", "in.safetensors", "out.safetensors").err == ""
    with safetensors.safe_open("out.safetensors", "numpy") as file:
        assert file.metadata() == {"by": "東"}
