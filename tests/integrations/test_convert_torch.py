"""What a torch checkpoint holds beside its tensors converts, and no code runs."""

import argparse
import collections
import datetime
import decimal
import fractions
import os
import pathlib
import types
import uuid
import zipfile

import numpy as np
import pytest
import torch

import treepack
from files.conftest import cli  # noqa: F401
from support.compare import assert_same

# ruff: noqa: F811 (the fixture)

GRID = np.arange(6, dtype="f4").reshape(2, 3)
RECORD = np.dtype([("a", "i1"), ("b", ">f8", (2,)), (("title", "c"), [("d", "U2")])], align=True)
VALUES = {
    "scalars": [np.float64(0.1), np.float16(2), np.int8(-1), np.True_, np.complex64(1j)],
    "text": [np.str_("東"), np.str_(""), np.bytes_(b"a"), np.array(["a", "bc"]), b"", b"\xff"],
    "arrays": [GRID, GRID.T, GRID[:0], GRID[:, ::2], np.array(7), GRID.astype(">i2")],
    "times": [np.datetime64("2024-01-01"), np.array([1], "m8[25ms]"), np.timedelta64(1)],
    "records": [np.ones(2, RECORD), np.ones(2, RECORD)[0], np.zeros(1, "V3")],
    "objects": np.array([["a", None], [np.float32(1), {"b": GRID}]], object).T,
    "dtypes": {np.dtype("f4"): np.dtype(">U3"), "in a tuple": (RECORD,)},
    "random": np.random.RandomState(0).get_state(),
    "arguments": argparse.Namespace(rate=np.float64(0.1), mean=GRID, out=pathlib.Path("a/b")),
    "namespace": types.SimpleNamespace(path=pathlib.PureWindowsPath("C:/a"), steps=range(3)),
    "dates": [datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC), datetime.date.max],
    "others": [decimal.Decimal("1.50"), fractions.Fraction(1, 3), uuid.UUID(int=7), slice(1, 2)],
    "containers": [
        collections.defaultdict(list, loss=[GRID]),
        collections.deque([GRID, 1], maxlen=5),
        collections.OrderedDict(a=GRID),
        collections.Counter("aab"),
        frozenset([np.int64(1)]),
    ],
}


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def converted(cli):
    status, _, err = cli("convert", "a.pt", "a.tpk")
    assert (status, err) == (0, "")
    return treepack.load("a.tpk")


@pytest.mark.parametrize("name", VALUES)
def test_values_come_as_torch_gives_them(cli, name):
    torch.save({"weight": torch.ones(2), "value": VALUES[name]}, "a.pt")
    tree = converted(cli)
    assert tree["weight"].tolist() == [1, 1]
    if name == "arrays":
        # NumPy's own unpickling swaps the bytes to this machine's order.
        assert_same(tree["value"], VALUES[name])
    else:
        assert_same(tree["value"], torch.load("a.pt", weights_only=False)["value"])


def test_an_array_met_twice_stays_one(cli):
    torch.save([GRID, (GRID,), torch.__version__], "a.pt")
    first, (second,), version = converted(cli)
    assert first is second and version == str(torch.__version__)


def test_a_checkpoint_from_numpy_1_on_windows(cli):
    torch.save([np.float64(0.1), GRID, pathlib.PureWindowsPath("C:/a")], "new.pt")
    with zipfile.ZipFile("new.pt") as new, zipfile.ZipFile("a.pt", "w") as old:
        for name in new.namelist():
            content = new.read(name).replace(b"numpy._core", b"numpy.core")
            old.writestr(name, content.replace(b"PureWindowsPath", b"WindowsPath"))
    assert_same(converted(cli), [np.float64(0.1), GRID, pathlib.PureWindowsPath("C:/a")])


REBUILD, EMPTY, _ = GRID.__reduce__()
OPEN = Call(open, ("ran", "w"))


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (argparse.Namespace(hook=OPEN), "open, which torch reads only by running code"),
        (np.array([OPEN]), "open, which torch reads only by running code"),
        (collections.defaultdict(os.getcwd), "getcwd, which torch reads only by running code"),
        (Call(np.load, ("ran",)), "numpy.load, which"),
        # With NumPy's own constructors, these would take the bytes for pointers.
        (Call(np.ndarray, ((1,), "O", b"pointer!")), "that NumPy did not pickle"),
        (Call(REBUILD, EMPTY, (1, (1,), np.dtype("O,O"), False, b"p" * 16)), "objects in its"),
        (Call(REBUILD, EMPTY, (1, (99,), np.dtype("f8"), False, bytes(8))), "damaged"),
    ],
)
def test_nothing_else_is_built(cli, value, cause):
    torch.save({"value": value}, "a.pt")
    status, _, err = cli("convert", "a.pt", "a.tpk")
    assert (status, err.count("\n"), os.listdir()) == (1, 1, ["a.pt"])
    assert cause in err
