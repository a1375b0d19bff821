"""A missing or failing part of CUDA gives the same bytes, or an error that says what to do."""

import itertools
import warnings

import cupy
import numpy as np
import pytest
from cupy.cuda import runtime

import treepack
from gpu.device import (
    KB,
    MB,
    assert_on_device,
    delay,
    filled,
    hardware_only,
    is_pinned,
    overwrite,
    random,
    rows,
    run_python,
    side_stream,
    to_device,
    two_devices,
)
from support.compare import assert_same
from treepack import UnpackError
from treepack.cuda import _pinned, configure, pack_async, pinned_buffer

OUT_OF_MEMORY, LAUNCH_FAILURE = 2, 719


def awkward(arrays):
    grid, ragged = arrays
    return [grid, grid[::-2, 1::3], grid.T[5:], grid[:, 7], ragged]


@pytest.fixture
def host():
    return [random((300, 200)), rows(60)]


def only_warning(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
        call()
    (warning,) = caught
    assert warning.category is RuntimeWarning
    return str(warning.message)


def every_way(tree, expected):
    buffer = pinned_buffer(len(expected))
    assert treepack.pack(tree) == expected
    assert pack_async(tree).result() == expected
    assert buffer[: treepack.pack_into(tree, buffer)] == expected


def test_without_the_kernel(host, request, any_budget):
    tree = awkward(to_device(host))
    frame = treepack.pack(tree)
    assert_same(treepack.unpack(frame), awkward(host))
    request.getfixturevalue("broken_compiler")
    message = only_warning(lambda: every_way(tree, frame))
    assert "cannot compile" in message
    assert "absent_header.h" in message


@pytest.mark.filterwarnings("ignore:treepack cannot compile")
def test_without_the_kernel_a_wide_view_comes_in_parts_and_in_order(broken_compiler):
    host, stream = random((40, MB), np.uint8), side_stream()
    array = to_device(host)
    assert_same(treepack.unpack(treepack.pack(array[::-3, ::1001])), host[::-3, ::1001])
    delay(stream)
    overwrite(array, 3, stream)
    frame = treepack.pack(array[:, 5], stream=stream)
    assert_same(treepack.unpack(frame), filled(host[:, 5], 3))


def test_without_pinned_memory(host, monkeypatch, fresh_warnings):
    def refuse(size, flags):
        raise runtime.CUDARuntimeError(OUT_OF_MEMORY)

    def both_ways():
        every_way(tree, frame)
        assert_on_device(treepack.unpack(treepack.pack(host), device="cuda"), host)

    tree = awkward(to_device(host))
    frame = treepack.pack(tree)
    configure(pinned_bytes=0)
    configure()
    monkeypatch.setattr(cupy.cuda, "PinnedMemory", refuse)
    assert "cannot pin host memory" in only_warning(both_ways)
    assert not is_pinned(pinned_buffer(100))


def test_a_full_device_still_packs(host):
    tree, pool = awkward(to_device(host)), cupy.cuda.MemoryPool()
    frame = treepack.pack(tree)
    pool.set_limit(size=1)
    with cupy.cuda.using_allocator(pool.malloc):
        every_way(tree, frame)
        with pytest.raises(MemoryError, match="Out of memory"):
            treepack.unpack(frame, device="cuda")


def fail_at(monkeypatch, owner, name, count, error):
    """The call of `owner.name` after `count` others raises `error`."""
    function, calls = getattr(owner, name), itertools.count()

    def flaky(*arguments):
        if next(calls) == count:
            raise error
        return function(*arguments)

    monkeypatch.setattr(owner, name, flaky)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), runtime.CUDARuntimeError(LAUNCH_FAILURE)])
@pytest.mark.parametrize("where", [(runtime, "memcpyAsync"), (treepack._native, "copy")])
@pytest.mark.parametrize("call", ["pack", "pack_async", "unpack"])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_an_exception_midway_leaves_nothing_behind(count, call, where, error, monkeypatch):
    host, stream = [random(192 * KB, np.uint8), rows(60)], side_stream()
    tree, frame = to_device(host), treepack.pack(host)
    configure(pinned_bytes=128 * KB)
    calls = {
        "pack": lambda: treepack.pack(tree, stream=stream),
        "pack_async": lambda: pack_async(tree, stream=stream).result(),
        "unpack": lambda: treepack.unpack(frame, device="cuda", stream=stream),
    }
    calls[call]()
    delay(stream)
    with monkeypatch.context() as patch:
        fail_at(patch, *where, count, error)
        with pytest.raises((type(error), treepack.TreepackError)):
            calls[call]()
    assert stream.done
    blocks = [_pinned.CACHE.lend(64 * KB) for _ in range(2)]
    assert None not in blocks
    for block in blocks:
        _pinned.CACHE.take_back(block)
    assert_same(treepack.unpack(treepack.pack(tree)), host)


def test_a_failure_to_make_the_views_waits_for_the_upload(host, monkeypatch):
    frame, stream = treepack.pack(host), side_stream()
    treepack.unpack(frame, device="cuda", stream=stream)
    delay(stream)
    with monkeypatch.context() as patch:
        fail_at(patch, cupy, "ndarray", 1, KeyboardInterrupt())
        with pytest.raises(KeyboardInterrupt):
            treepack.unpack(frame, device="cuda", stream=stream)
    assert stream.done


@two_devices
def test_a_failure_on_one_device_waits_for_the_other(monkeypatch):
    first = to_device(random(100 * KB))
    with cupy.cuda.Device(1):
        second = to_device(random(100 * KB))
    fail_at(monkeypatch, runtime, "memcpyAsync", 1, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        treepack.pack([first, second])
    assert cupy.cuda.Stream.null.done
    with cupy.cuda.Device(1):
        assert cupy.cuda.Stream.null.done


@pytest.mark.parametrize("tree", [np.arange(3), "no arrays"])
def test_a_bad_device(tree):
    frame = treepack.pack(tree)
    with pytest.raises(UnpackError, match="no device cuda:99; this process has .*cuda:0"):
        treepack.unpack(frame, device="cuda:99")
    for device in "gpu", "cuda:", "cuda:-1", "CUDA", 0:
        with pytest.raises(UnpackError, match='device must be "cpu", "cuda", "cuda:N" or "source"'):
            treepack.unpack(frame, device=device)


@two_devices
def test_a_source_device_that_is_not_here(monkeypatch):
    with cupy.cuda.Device(1):
        frame = treepack.pack(to_device(random(3)))
    monkeypatch.setattr(runtime, "getDeviceCount", lambda: 1)
    with pytest.raises(UnpackError, match="no device cuda:1; this process has only cuda:0"):
        treepack.unpack(frame, device="source")
    assert_on_device(treepack.unpack(frame, device="cuda"), random(3))


OPEN_WITHOUT_A_GPU = """
import treepack, treepack.cuda
print(treepack.load(sys.argv[1]).tolist())
for call in (lambda: treepack.load(sys.argv[1], device="cuda"),
             lambda: treepack.load(sys.argv[1], device="source"),
             lambda: treepack.cuda.pinned_buffer(1)):
    try:
        call()
    except treepack.TreepackError as error:
        print(error)
"""


@pytest.mark.parametrize(
    ("setup", "advice"),
    [
        ("sys.modules['cupy'] = None", "install treepack[cuda12] or treepack[cuda13]"),
        ("import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''", "check that nvidia-smi lists one"),
    ],
)
def test_without_cupy_or_a_driver(setup, advice, tmp_path):
    treepack.save(to_device(np.arange(3)), tmp_path / "tree")
    values, *errors = run_python(setup + OPEN_WITHOUT_A_GPU, tmp_path / "tree").splitlines()
    assert values == "[0, 1, 2]"
    assert [advice in error for error in errors] == [True] * 3


AFTER_A_FORK = """
import os, numpy as np, treepack
frame = treepack.pack(np.arange(3))
treepack.unpack(frame, device="cuda")
if not os.fork():
    try:
        treepack.unpack(frame, device="cuda")
    except treepack.UnpackError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


@hardware_only
def test_a_forked_child_is_told_why():
    assert "not forked after using CUDA" in run_python(AFTER_A_FORK)


HOST_WORK = """
import numpy as np, treepack, treepack.cuda
tree = {"x": np.arange(5), "y": [np.ones(2)]}
treepack.unpack(treepack.pack(tree), device="source")
treepack.unpack(treepack.cuda.pack_async(tree).result())
treepack.cuda.configure(pinned_bytes=0)
treepack.load(sys.argv[1])
print("cupy" in sys.modules, "libcuda.so" in open("/proc/self/maps").read())
"""


@pytest.mark.parametrize("imported", [False, True])
def test_host_work_never_starts_cuda(imported, tmp_path):
    treepack.save(to_device(np.arange(3)), tmp_path / "tree")
    # Any call of CUDA's runtime would raise here without a driver, and load it with one.
    output = run_python("import cupy" * imported + HOST_WORK, tmp_path / "tree")
    assert output.split() == [str(imported), "False"]
