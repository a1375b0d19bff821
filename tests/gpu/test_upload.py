import dataclasses
import gc

import cupy
import ml_dtypes
import numpy as np
import pytest

import treepack
from gpu.device import (
    KB,
    MB,
    as_arrays,
    assert_on_device,
    assert_same,
    cupy_only,
    each_library,
    filled,
    hardware_only,
    overwrite,
    own,
    random,
    rows,
    to_device,
    to_host,
    two_devices,
)
from treepack import UnpackError
from treepack.cuda import pinned_buffer

pytestmark = each_library


@pytest.fixture
def host():
    bfloat16 = [ml_dtypes.bfloat16] * (np.lib.NumpyVersion(np.__version__) >= "2.1.2")
    return {
        "bytes": rows(200, np.uint8, longest=900),
        "large": random(MB + 1, np.uint8),
        "ranks": [random(shape, "c16") for shape in [(), 0, (3, 0), (5, 7), (2, 3, 4)]],
        "fortran": np.asfortranarray(random((30, 20))),
        "dtypes": [random(9, dtype) for dtype in [*"?bhiqBHIQefdFD", *bfloat16]],
        "other": ["text", 3, None, np.float32(2)],
    }


def leaves(tree):
    if isinstance(tree, dict | list):
        items = tree.values() if isinstance(tree, dict) else tree
        return [leaf for item in items for leaf in leaves(item)]
    return [tree] if isinstance(tree, cupy.ndarray) else []


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("allocate", [bytearray, pinned_buffer])
def test_every_array_goes_up_aligned(host, allocate, shift, any_budget):
    frame = treepack.pack(own(host))
    buffer = memoryview(allocate(len(frame) + shift))[shift:]
    buffer[:] = frame
    tree = treepack.unpack(buffer, device="cuda")
    assert_on_device(tree, host)
    assert to_host(tree["fortran"]).flags.f_contiguous
    assert all(array.data.ptr % array.itemsize == 0 for array in leaves(as_arrays(tree)))


@cupy_only
def test_arrays_are_views_of_one_allocation_and_keep_it(host):
    tree = treepack.unpack(treepack.pack(host), device="cuda")
    assert len({array.data.mem.ptr for array in leaves(tree)}) == 1
    kept = tree["fortran"]
    del tree
    gc.collect()
    overwrite(to_device(random(2 * MB, np.uint8)), 0, None)
    cupy.cuda.get_current_stream().synchronize()
    assert_on_device(kept, host["fortran"])


def test_an_array_of_a_kilobyte_is_aligned_as_the_allocator_s_are():
    host = [random(size, "f2") for size in (3, 1024, *range(20), 500, 5, 501)]
    tree = treepack.unpack(treepack.pack(own(host)), device="cuda")
    assert_on_device(tree, host)
    assert [array.data.ptr % 512 for array in as_arrays(tree) if array.nbytes >= 1000] == [0] * 3


def test_a_copy_has_allocations_of_its_own():
    host = [row for row in rows(40) if len(row)]
    tree = treepack.unpack(treepack.pack(own(host)), device="cuda", copy=True)
    assert_on_device(tree, host)
    assert all(array.data.ptr == array.data.mem.ptr for array in as_arrays(tree))


def test_arrays_do_not_overlap():
    host = rows(30)
    tree = treepack.unpack(treepack.pack(own(host)), device="cuda")
    overwrite(tree[::2], 9, None)
    cupy.cuda.get_current_stream().synchronize()
    host[::2] = filled(host[::2], 9)
    assert_on_device(tree, host)


def test_a_tree_of_empty_arrays():
    host = [np.empty((0, 3)), np.empty(0, np.int8)]
    assert_on_device(treepack.unpack(treepack.pack(own(host)), device="cuda"), host)


@cupy_only
def test_the_highest_rank():
    host = np.ones((1,) * (64 if cupy.__version__ >= "14" else 32))
    assert_on_device(treepack.unpack(treepack.pack(host), device="cuda"), host)


@cupy_only
def test_what_the_device_cannot_hold_stays_on_the_host():
    host = [
        np.array(["a", "bc"]),
        np.array([1, 2], ">i4"),
        np.array([1, 2], "M8[D]"),
        np.array([1, 2], np.longdouble),
        np.array([None, 1]),
        np.zeros(2, "i4,f4"),
        random(3, ml_dtypes.float8_e5m2),
        np.ma.array([1.0, 2.0], mask=[True, False]),
    ]
    assert_same(treepack.unpack(treepack.pack(host), device="cuda"), host)


@pytest.mark.parametrize("device", ["cuda", "source"])
@cupy_only
def test_what_came_from_the_device_can_go_back(device):
    host = [random(5, "M8[s]"), random(5, ml_dtypes.float8_e4m3fn)]
    assert_on_device(treepack.unpack(treepack.pack(to_device(host)), device=device), host)


def test_source_sends_each_leaf_home():
    host = rows(40)
    tree = [to_device(row) if index % 3 else row for index, row in enumerate(host)]
    back = treepack.unpack(treepack.pack(tree), device="source")
    assert list(map(type, back)) == list(map(type, tree))
    assert_same(to_host(back), host)


def test_inside_a_custom_type_only_device_leaves_move():
    class Index:
        def __init__(self, table, keys):
            self.table, self.keys = table, keys

    @treepack.register
    @dataclasses.dataclass
    class Batch:
        index: Index
        ids: object

    treepack.register(Index, encode=lambda it: (it.table, it.keys), decode=lambda two: Index(*two))
    table, keys, ids = random((4, 4)), random(4), random(9)
    frame = treepack.pack(Batch(Index(to_device(table), keys), own(ids)))
    back = treepack.unpack(frame, device="cuda")
    assert_on_device([back.index.table, back.ids], [table, ids])
    assert_same(back.index.keys, keys)


@cupy_only
def test_a_subtree_takes_only_its_own_memory():
    host = {"rows": [random(100 * KB, seed=seed) for seed in range(8)], "rest": random(MB)}
    row = treepack.view(treepack.pack([{"x": row} for row in host["rows"]]))[5]
    back = row.unpack(device="cuda")
    assert_on_device(back["x"], host["rows"][5])
    assert back["x"].data.mem.size < 2 * back["x"].nbytes
    assert_on_device(treepack.view(treepack.pack(host))["rows"].unpack(device="cuda"), host["rows"])


@cupy_only
def test_a_damaged_frame_never_reaches_past_its_allocation():
    frame = treepack.pack({"rows": rows(6), "grid": [random((2, 3)), random((4, 5))]})
    # It is small, so it has the short header.
    structure = int.from_bytes(frame[10:12], "little")
    refused = 0
    for position in range(16, 16 + structure):
        for flip in 0x01, 0x40, 0xFF:
            damaged = bytearray(frame)
            damaged[position] ^= flip
            try:
                tree = treepack.unpack(damaged, device="cuda")
            except UnpackError:
                refused += 1
                continue
            for array in leaves(tree):
                block = array.data.mem
                assert block.ptr <= array.data.ptr <= block.ptr + block.size - array.nbytes
    assert refused > structure


@two_devices
def test_a_named_device(host):
    frame = treepack.pack(own(host))
    assert_on_device(treepack.unpack(frame, device="cuda:1"), host, device=1)
    assert cupy.cuda.Device().id == 0
    with cupy.cuda.Device(1):
        tree = treepack.unpack(frame, device="cuda")
    assert_on_device(tree, host, device=1)


@two_devices
def test_source_with_two_devices():
    host = [random(10), random(20)]
    with cupy.cuda.Device(1):
        second = to_device(host[1])
    back = treepack.unpack(treepack.pack([to_device(host[0]), second]), device="source")
    for device in 0, 1:
        assert_on_device(back[device], host[device], device)


@hardware_only
@cupy_only
def test_kernels_run_on_the_views():
    host = [np.arange(n, dtype=dtype) for n in (3, 5, 1001) for dtype in ("i1", "f2", "i8", "c16")]
    tree = treepack.unpack(treepack.pack(host), device="cuda")
    assert_same([(array + array).get() for array in tree], [array + array for array in host])
