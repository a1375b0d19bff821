"""The types of pandas, Arrow, polars, SciPy, Pillow and torch, by every way that a tree goes."""

import io
import subprocess
import sys

import fuzz_libraries
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from library_values import STRATEGIES
from PIL import Image
from scipy import sparse
from strictest import assert_identical
from tensordict import TensorDict
from torch.utils.data import DataLoader

import treepack
import treepack.torch
from golden.cases import FOLDER
from golden.library_cases import LIBRARY_CASES
from support import strategies
from support.programs import run_function
from support.roundtrip import address, is_view_of, placed, refusal
from support.states import state_of, with_state
from treepack import UnpackError, pack, unpack
from treepack.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
each_case = pytest.mark.parametrize("case", LIBRARY_CASES, ids=lambda case: case.name)


def first(samples):
    return samples[0]


@pytest.mark.parametrize("name", STRATEGIES)
def test_through_pack_a_file_a_channel_and_a_loader(name, tmp_path):
    channel, seen = treepack.Channel(), []

    @settings(strategies.quick, max_examples=150)
    @given(STRATEGIES[name])
    def check(value):
        assert_identical(unpack(pack(value), trusted=True), value)
        treepack.save([value, value], tmp_path / "file", compress="lz4", checksum=True)
        assert_identical(treepack.load(tmp_path / "file", trusted=True, copy=True), [value, value])
        channel.put({"value": value})
        assert_identical(channel.get(), {"value": value})
        seen.append(value)

    check()
    collate = treepack.torch.collate(first)
    # polars' threads do not survive a fork.
    method = "spawn" if name == "polars" else "fork"
    loader = DataLoader(seen, num_workers=1, collate_fn=collate, multiprocessing_context=method)
    assert_identical(list(loader), seen)


@each_case
def test_golden_frames(case):
    assert_identical(treepack.load(case.path, trusted=True), case.expected())
    assert main(["verify", str(case.path)]) == main(["inspect", str(case.path)]) == 0


def test_every_golden_frame_has_a_case():
    assert sorted(FOLDER.glob("libraries/*")) == sorted(case.path for case in LIBRARY_CASES)


WITHOUT_LIBRARIES = """
import sys, pytest, treepack
libraries = "pandas", "polars", "pyarrow", "scipy", "PIL", "torch", "tensordict"
libraries += "pydantic", "pydantic_core", "msgspec", "dateutil", "pytz"
sys.modules.update(dict.fromkeys(libraries))
for path in sys.argv[1:]:
    if path.endswith("parsed.tpk"):
        assert treepack.view(path)["Url"] == "s3://bucket/key"
        with pytest.raises(treepack.UnpackError, match="needs pytz"):
            treepack.view(path)["pytz"]
    else:
        assert len(list(treepack.view(path).values())) > 1
    with pytest.raises(treepack.UnpackError, match="needs"):
        treepack.load(path)
"""


def test_a_view_needs_no_library():
    paths = [case.path for case in LIBRARY_CASES[1:]]
    subprocess.run([sys.executable, "-c", WITHOUT_LIBRARIES, *paths], check=True)


def test_a_view_builds_a_table_and_opens_a_tensordict():
    frame = pd.DataFrame({"a": [1]})
    lazy = treepack.view(pack([frame, TensorDict({"x": torch.ones(2)})]))
    assert_identical(lazy[0], frame)
    assert lazy[1]["x"].tolist() == [1, 1]


def test_columns_are_views_of_the_frame():
    numbers = np.arange(5000)
    zoned = pd.to_datetime(numbers, utc=True)
    table = pd.DataFrame({"a": numbers, "b": pd.array(numbers), "c": zoned, "d": ["x"] * 5000})
    tree = [table, pa.table({"a": numbers}), pl.Series(numbers), sparse.eye_array(999).tocsr()]
    frame = placed(pack(tree))
    table, arrow, series, matrix = unpack(frame)
    text = table["d"].array.__arrow_array__().chunk(0).buffers()[2]
    arrays = [table["a"].values, table["b"].array._data, table["c"].array.asi8, matrix.indices]
    arrays += [np.frombuffer(text, "u1"), arrow["a"].chunk(0).to_numpy(), series.to_numpy()]
    assert [is_view_of(array, frame) for array in arrays] == [True] * 7
    assert address(arrays[-1]) % 8 == 0


def test_frames_that_shared_memory_are_independent():
    table = pd.DataFrame({"a": [1, 2], "b": pd.array([1, 2]), "c": pd.Categorical([1, 2])})
    one, other, column = unpack(bytearray(pack([table, table.copy(deep=False), table["b"]])))
    one.iloc[0] = 2
    assert_identical([other, column], [table, table["b"]])


def test_a_wide_frame_is_not_fragmented():
    assert unpack(pack(pd.DataFrame(np.ones((3, 500)))))._mgr.nblocks == 1


WORDS = [f"{n:040}" for n in range(9999)]


@pytest.mark.parametrize(
    "whole",
    [
        pd.DataFrame({"a": range(9999), "b": WORDS}),
        pa.table({"a": range(9999), "b": WORDS, "c": [[word] for word in WORDS]}),
        pa.record_batch({"b": pa.array(WORDS, pa.string_view())}),
        pl.DataFrame({"a": range(9999), "b": WORDS, "c": [[word] for word in WORDS]}),
    ],
    ids=["pandas", "Table", "views", "polars"],
)
def test_a_slice_stores_its_own_rows_alone(whole):
    frame = pack(whole[5000:5003])
    assert len(frame) < 3000
    assert_identical(unpack(frame), whole[5000:5003])


class Unregistered(pa.ExtensionType):
    def __init__(self):
        super().__init__(pa.int8(), "test.unregistered")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, *_):
        return cls()


def animation():
    frames = [Image.new("L", (2, 2), shade) for shade in (0, 99)]
    frames[0].save(file := io.BytesIO(), "GIF", save_all=True, append_images=frames[1:])
    return Image.open(file)


def corrupt_matrix():
    matrix = sparse.eye_array(3).tocsr()
    matrix.indices[0] = 9
    return matrix


def with_extension():
    return pa.table({"a": pa.ExtensionArray.from_storage(Unregistered(), pa.array([1], "int8"))})


INEXACT = {
    "object": (lambda: pd.DataFrame({"a": [len]}), "builtin_function"),
    "sparse column": (lambda: pd.Series([0, 1], dtype="Sparse[int]"), "SparseArray"),
    "extension": (with_extension, "register_extension_type"),
    "polars objects": (lambda: pl.Series([len], dtype=pl.Object), "Python objects"),
    "128 bits": (lambda: pl.Series([1], dtype=pl.Int128), "no Arrow form"),
    "animation": (animation, "several frames"),
    "index": (corrupt_matrix, "out of range"),
}


@pytest.mark.parametrize("name", INEXACT)
def test_what_would_not_be_exact_is_refused_with_its_path(name):
    make, cause = INEXACT[name]
    assert refusal({"a": [make()]}, cause).path == 'tree["a"][0]'
    if name not in ("polars objects", "index", "extension"):
        assert_identical(unpack(pack(make(), allow_pickle=True), allow_pickle=True), make())


def test_an_extension_type_must_be_registered_at_both_ends():
    pa.register_extension_type(Unregistered())
    frame = pack(with_extension())
    assert_identical(unpack(frame), with_extension())
    pa.unregister_extension_type("test.unregistered")
    with pytest.raises(UnpackError, match="test.unregistered"):
        unpack(frame)


def test_an_opened_image_can_be_used():
    Image.new("RGB", (8, 8), "red").save(file := io.BytesIO(), "PNG")
    image = unpack(pack(Image.open(file)))
    image.putpixel((0, 0), (1, 2, 3))
    image.rotate(90).save(io.BytesIO(), "JPEG")
    with image:
        assert (image.format, np.asarray(image)[0, 0].tolist()) == ("PNG", [1, 2, 3])


def test_tensors_inside_a_pickle_are_the_codec_s():
    model = torch.nn.Linear(99, 99)
    frame = placed(pack([model, model.weight], allow_pickle=True))
    back, weight = unpack(frame, allow_pickle=True)
    assert back.weight is weight and is_view_of(weight.detach().numpy(), frame)
    assert_identical(back(torch.ones(99)), model(torch.ones(99)))


def test_sparse_tensors_among_dense_ones():
    dense = torch.eye(3)
    tree = [dense, dense.to_sparse(), torch.nn.Parameter(dense.to_sparse()), dense + 1] * 3
    assert_identical(unpack(pack(tree)), tree)
    assert refusal([*tree, torch.empty(1, device="meta")]).path == "tree[12]"


def changed(value, change):
    name, state = state_of(value)
    return name, change(*state)


def overlong_text():
    name, (stream, extensions) = state_of(pa.table({"a": ["abcdefg", "hi"]}))
    good, bad = (np.array(offsets, "i4").tobytes() for offsets in ([0, 7, 9], [0, 10**6, 9]))
    content = np.concatenate(stream.arrays).tobytes()
    assert good in content
    return name, (np.frombuffer(content.replace(good, bad), "u1"), extensions)


TWO, ONES = pd.RangeIndex(2), np.ones(2)
ROWS = torch.ones(3), torch.tensor([0, 9, 3])
DAMAGED = [
    overlong_text(),
    ("pyarrow.Table", (np.zeros(64, "u1") + 1, [])),
    ("polars.DataFrame", {"a": [1]}),
    ("pandas.Categorical", (np.array([2], "i1"), TWO, False)),
    ("pandas.IntegerArray", (np.arange(3), np.zeros(2, "?"))),
    ("pandas.MultiIndex", ([TWO], [np.array([256])], [None], None)),
    ("pandas.Series", (np.ones(3), TWO, None, {}, True)),
    ("pandas.DataFrame", (TWO, TWO, {0: (np.array([0, 0]), np.ones((2, 2)))}, {}, True)),
    ("pandas.DataFrame", (TWO, TWO, {0: (np.array([0, 1]), np.ones((2, 1)))}, {}, True)),
    ("pandas.DataFrame", (pd.RangeIndex(10**15), TWO, {}, {}, True)),
    ("scipy.sparse.csr_array", ((2, 2), ONES, (np.array([0, 2]), np.array([0, 1, 2])))),
    ("scipy.sparse.csr_array", ((2, 2), ONES, (np.array([0, -1]), np.array([0, 1, 2])))),
    ("scipy.sparse.csc_array", ((2, 2), ONES, (np.array([0, 1]), np.array([0, 9, 2])))),
    ("scipy.sparse.coo_array", ((2, 2), ONES, (np.array([0, 1]), np.array([0, 2])))),
    ("scipy.sparse.lil_array", ((10**12, 2), ONES, (np.array([0, 1]), np.array([0, 1])))),
    changed(Image.new("L", (2, 2)), lambda mode, size, *rest: (mode, (2, 3), *rest)),
    changed(Image.new("L", (0, 2)), lambda mode, size, *rest: (mode, (0, 2**31 - 1), *rest)),
    ("PIL.Image.open", None),
    ("torch.sparse", ("coo", (2,), torch.ones(1), (torch.tensor([[2]]),), False, False, False)),
    ("torch.jagged", (*ROWS, None, 1, False, False)),
]


@pytest.mark.parametrize(("name", "state"), DAMAGED, ids=[name for name, _ in DAMAGED])
def test_a_damaged_state_is_refused(name, state):
    with pytest.raises(UnpackError):
        unpack(with_state(name, state))


def test_mutated_frames():
    read, _, refused, _ = run_function(fuzz_libraries.main, 60, 0, 3000).split()
    assert int(read) > 100 and int(refused) > 100


def test_a_matrix_with_unsorted_rows_can_be_summed():
    matrix = sparse.csr_array((np.arange(3.0), [2, 0, 1], [0, 3]), (1, 3))
    assert treepack.unpack(treepack.pack(matrix)).sum() == 3
