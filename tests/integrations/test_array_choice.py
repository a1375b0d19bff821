"""`arrays=`: every array that a library can hold comes back as that library's."""

import dataclasses
import io
from datetime import datetime, timedelta, timezone

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import pytz
import torch
from tensordict import TensorDict

import treepack
from support.compare import assert_same
from support.programs import run_function
from support.roundtrip import address, is_view_of, placed
from treepack import Ragged, pack, unpack


@treepack.register
@dataclasses.dataclass
class Row:
    x: object


class Hooked:
    def __init__(self, content):
        self.content = content


treepack.register(Hooked, encode=lambda it: it.content, decode=Hooked)


def test_torch():
    tree = {
        "one": np.arange(3.0),
        "rows": [Row(np.ones((n, 2), "q")) for n in range(9)],
        "half": np.ones(2, ml_dtypes.bfloat16),
        "ragged": Ragged(np.arange(3), [0, 1, 3]),
        "layout": np.ones((2, 3, 4)).transpose(1, 2, 0),
        "weight": torch.nn.Parameter(torch.ones(2)),
    }
    frame = placed(pack(tree))
    back = unpack(frame, arrays="torch")
    assert is_view_of(back["one"].numpy(), frame) and back["one"].tolist() == [0, 1, 2]
    assert (back["rows"][8].x.dtype, back["half"].dtype) == (torch.int64, torch.bfloat16)
    assert back["ragged"][1].tolist() == [1, 2] and type(back["ragged"].values) is torch.Tensor
    assert back["layout"].stride() == (4, 1, 12) and type(back["weight"]) is torch.nn.Parameter


def test_what_torch_cannot_hold_stays():
    tree = [np.array(["a"]), np.zeros(1, "M8[s]"), np.ones(1, ">f4"), np.float32(1), np.ma.ones(1)]
    assert_same(unpack(pack(tree), arrays="torch"), tree)


def test_numpy_gives_views_of_a_read_only_frame():
    frame = pack([torch.ones(2, requires_grad=True), torch.ones(2).bfloat16()])
    back = unpack(frame, arrays="numpy")
    assert_same(back, [np.ones(2, "f4"), np.ones(2, ml_dtypes.bfloat16)])
    assert is_view_of(back[0], frame)


def test_arrays_inside_other_types_are_left_alone_even_if_tied():
    tied = np.ones(3)
    tree = [tied, Hooked(tied), tied, pd.Series([1.0]), Hooked(torch.ones(1))]
    first, hooked, again, series, _ = unpack(pack(tree), arrays="torch")
    assert first is again and type(first) is torch.Tensor
    assert type(hooked.content) is type(series.values) is np.ndarray
    assert type(unpack(pack(tree), arrays="numpy")[4].content) is torch.Tensor


def test_every_call_that_unpacks(tmp_path):
    tree, options = [np.ones(2)], {"arrays": "torch"}
    treepack.save(tree, path := tmp_path / "file")
    channel = treepack.Channel()
    channel.put(tree), channel.put(tree)
    results = [
        treepack.load(path, **options),
        treepack.read(io.BytesIO(pack(tree)), **options),
        next(treepack.iter_read(io.BytesIO(pack(tree)), **options)),
        treepack.view(pack([tree]))[0].unpack(**options),
        treepack.Packed(tree).unpack(**options),
        channel.get(**options),
        next(channel.iter(**options)),
    ]
    assert [type(result[0]) for result in results] == [torch.Tensor] * 7


@pytest.mark.parametrize(
    "options", [{"arrays": "cupy"}, {"arrays": np}, {"arrays": "numpy", "device": "cuda"}]
)
def test_a_bad_choice_costs_no_message(options):
    channel = treepack.Channel()
    channel.put(1)
    with pytest.raises(ValueError, match="arrays"):
        channel.get(**options)
    assert channel.get() == 1


def test_jax():
    # JAX starts threads, and other tests fork.
    run_function(with_jax)


def with_jax():
    import jax

    tree = {
        "large": np.ones(9999, "f4"),
        "half": torch.ones(2).bfloat16(),
        "wide": np.array([2**40]),
        "ragged": Ragged(np.arange(3, dtype="i4"), [0, 1, 3]),
        "held": TensorDict({"x": torch.ones(2).bfloat16()}),
    }
    frame = placed(pack(tree))
    back = unpack(frame.toreadonly(), arrays="jax")
    assert 0 < back["large"].unsafe_buffer_pointer() - address(frame) < len(frame)
    assert isinstance(back["half"], jax.Array) and back["half"].dtype == jax.numpy.bfloat16
    assert_same(back["wide"], tree["wide"])
    padded, mask = back["ragged"].to_padded(-1)
    assert isinstance(mask, jax.Array) and padded.tolist() == [[0, -1], [1, 2]]
    assert_same(unpack(pack(back["ragged"].to("cpu")), arrays="numpy"), tree["ragged"])
    assert back["held"]["x"].dtype == torch.bfloat16
    jax.config.update("jax_enable_x64", True)
    assert isinstance(unpack(frame, arrays="jax")["wide"], jax.Array)


@pytest.mark.parametrize("zone", [pytz.utc, timezone(timedelta(hours=2))], ids=["pytz", "offset"])
def test_an_array_after_a_custom_type_is_converted_at_any_depth(zone):
    tree = [datetime(2026, 1, 1, tzinfo=zone), np.arange(3)]
    for depth in range(30):
        back = unpack(pack(tree), arrays="torch")
        for _ in range(depth):
            back = back[0]
        assert type(back[1]) is torch.Tensor
        tree = [tree]
