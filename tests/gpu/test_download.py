"""Whatever the device holds, the frame has the same bytes as the host would give."""

import dataclasses
import sys

import cupy
import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import treepack
from gpu.device import (
    KB,
    MB,
    assert_same,
    cupy_only,
    each_library,
    hardware_only,
    random,
    rows,
    to_device,
    two_devices,
)
from treepack import Ragged
from treepack.cuda import pack_async, pinned_buffer

pytestmark = each_library

DTYPES = [*"?bhiqBHIQefdFD", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, "M8[s]"]
VIEWS = {
    "every other": lambda array: array[::2],
    "columns": lambda array: array[:, 1:-1],
    "one column": lambda array: array[:, 3, 2],
    "backwards": lambda array: array[::-1, :, ::-1],
    "transposed": lambda array: array.swapaxes(0, 1),
    "fortran": lambda array: array.swapaxes(0, 2),
    "fortran slice": lambda array: array.swapaxes(0, 2)[1:],
    "one item": lambda array: array[2:3, 4:5, 1:2],
    "broadcast": lambda array: sys.modules[type(array).__module__].broadcast_to(
        array[0], (3, 50, 12)
    ),
}


def into_pinned(tree):
    buffer = pinned_buffer(len(treepack.pack(tree)) + 64)
    np.frombuffer(buffer, np.uint8).fill(0xEE)
    size = treepack.pack_into(tree, buffer)
    assert buffer[size:] == b"\xee" * 64
    return bytes(buffer[:size])


def assert_packs_as(tree, expected):
    """Each of the three ways down gives one frame, and it holds `expected`."""
    frame = treepack.pack(tree)
    assert_same(treepack.unpack(frame), expected)
    assert into_pinned(tree) == frame
    assert pack_async(tree).result() == frame


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_every_dtype_and_rank(dtype, library):
    if (dtype, library) == ("M8[s]", "torch"):
        pytest.skip("torch has no dates")
    host = [random(shape, dtype) for shape in [(), 1, 0, (3, 0, 2), (5, 7), (2, 3, 4, 5)]]
    assert_packs_as(to_device(host), host)


def test_fortran_order_is_kept():
    host = np.asfortranarray(random((30, 20)))
    back = np.asarray(treepack.unpack(treepack.pack(to_device(host))))
    assert back.flags.f_contiguous
    assert_same(back, host)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "c16"])
def test_strided_arrays(dtype, any_budget, library):
    # torch has no negative strides.
    views = {name: it for name, it in VIEWS.items() if (name, library) != ("backwards", "torch")}
    host = random((40, 50, 12), dtype)
    array = to_device(host)
    assert_packs_as(
        {name: view(array) for name, view in views.items()},
        {name: view(host) for name, view in views.items()},
    )


def test_a_strided_row_larger_than_a_block(small_budget):
    host = random((2, 3, 100 * KB), np.uint8)
    assert_packs_as(to_device(host)[:, ::2, 5:], host[:, ::2, 5:])


@settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.data(), st.sampled_from(["u1", "i2", "f4", "f8", "c16"]))
@cupy_only
def test_any_view(data, dtype):
    shape = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
    index = tuple(data.draw(st.slices(length)) for length in shape)
    axes = data.draw(st.permutations(range(len(shape))))
    host = random(shape, dtype)
    frame = treepack.pack(to_device(host)[index].transpose(axes))
    assert_same(treepack.unpack(frame), host[index].transpose(axes))


@pytest.mark.parametrize("dtype", ["u1", "f2", "i4", "c16"])
def test_ragged_lists(dtype, any_budget):
    host = rows(300, dtype, longest=600)
    assert_packs_as(to_device(host), host)


def test_a_device_list_takes_the_form_of_a_host_list():
    host = rows(100)
    frame = treepack.pack(to_device(host))
    assert len(frame) == len(treepack.pack(host))
    assert_same(treepack.view(frame).to_ragged(), Ragged.from_arrays(host))


def test_arrays_around_the_size_of_a_block(any_budget):
    host = [random(size, np.uint8) for size in (64 * KB - 1, 64 * KB, 64 * KB + 1, MB + 3, 1)] * 6
    host = [array.copy() for array in host]
    assert_packs_as(to_device(host), host)


def test_host_arrays_between_device_arrays_survive(any_budget):
    host = [random((1 + index % 7, index + 1), np.uint8) for index in range(120)]
    host = {f"{index}": array.astype("bhiq"[index % 4]) for index, array in enumerate(host)}
    host |= {"large": random(MB), "text": "naïve", "last": random((40, 40))}
    tree = {
        key: to_device(value) if index % 3 else value
        for index, (key, value) in enumerate(host.items())
    }
    assert_packs_as(tree, host)


def test_one_list_mixes_host_and_device():
    host = rows(90)
    assert_packs_as([to_device(row) if len(row) % 2 else row for row in host], host)


def test_strided_and_dense_rows_in_one_list():
    host = [random(2 * length) for length in range(2, 60)]

    def some_strided(arrays):
        return [array[::2] if index % 4 == 1 else array for index, array in enumerate(arrays)]

    assert_packs_as(some_strided(to_device(host)), some_strided(host))


def test_records():
    host = [{"id": id, "ids": row, "box": random((id, 4))} for id, row in enumerate(rows(50))]
    assert_packs_as(to_device(host), host)


def test_a_tied_array_is_stored_once():
    array = to_device(random(10_000))
    frame = treepack.pack({"input": array, "output": array})
    assert len(frame) < 1.1 * array.nbytes
    for device in "cpu", "cuda":
        back = treepack.unpack(frame, device=device)
        assert back["input"] is back["output"]


def test_inside_a_dataclass():
    @treepack.register
    @dataclasses.dataclass
    class Layer:
        weight: object

    host = random((8, 8))
    back = treepack.unpack(treepack.pack(Layer(to_device(host))))
    assert type(back) is Layer
    assert_same(back.weight, host)


@cupy_only
def test_a_subclass_is_refused():
    class Tagged(cupy.ndarray):
        pass

    with pytest.raises(treepack.PackError, match=r'tree\["x"\].*Tagged'):
        treepack.pack({"x": to_device(random(4)).view(Tagged)})


@two_devices
def test_two_devices_in_one_list(any_budget):
    host = [*rows(100), random(100 * KB), random(100 * KB, seed=1)]
    tree = []
    for index, array in enumerate(host):
        with cupy.cuda.Device(index % 2):
            tree.append(to_device(array))
    assert_packs_as([tree, tree[-1][::3]], [host, host[-1][::3]])
    assert cupy.cuda.Device().id == 0


@hardware_only
@cupy_only
def test_offsets_beyond_four_gigabytes():
    array = cupy.arange(5 << 27, dtype=np.int64)
    back = treepack.unpack(treepack.pack({"dense": array, "strided": array[::-1001]}))
    assert np.array_equal(back["dense"][::999], np.arange(0, 5 << 27, 999))
    assert np.array_equal(back["strided"], np.arange((5 << 27) - 1, -1, -1001))
    again = treepack.unpack(treepack.pack(back), device="cuda")
    assert cupy.array_equal(again["dense"], array)
