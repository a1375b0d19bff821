"""A missing or failing part of CUDA gives the same bytes, or an error that says what to do."""

import contextlib
import io
import itertools
import mmap

import cupy
import numpy as np
import pytest
from cupy.cuda import runtime

import treepack
from gpu import STANDIN
from gpu.device import (
    KB,
    LAUNCH_FAILURE,
    MB,
    NO_DRIVER,
    NO_GPU,
    OUT_OF_MEMORY,
    address_of,
    assert_on_device,
    assert_same,
    before_host_copy,
    capturing,
    cupy_only,
    delay,
    each_library,
    empty_caches,
    entering,
    filled,
    is_pinned,
    only_warning,
    overwrite,
    own,
    random,
    rows,
    run_python,
    side_stream,
    standin_only,
    to_device,
    two_devices,
    using,
)
from gpu.standin.controls import INTERRUPT
from treepack import UnpackError, _native
from treepack._arrays.cuda import DriverError
from treepack.cuda import _pinned, _pipeline, configure, pack_async, pinned_buffer

pytestmark = each_library


def awkward(arrays, step=2):
    grid, ragged = arrays
    return [grid, grid[::step, 1::3], grid.T[5:], grid[:, 7], ragged]


@pytest.fixture
def host():
    return [random((300, 200)), rows(60)]


def every_way(tree, expected):
    buffer = pinned_buffer(len(expected))
    assert treepack.pack(tree) == expected
    assert pack_async(tree).result() == expected
    assert buffer[: treepack.pack_into(tree, buffer)] == expected


def test_without_the_kernel(host, request, any_budget, library):
    # torch has no negative strides.
    step = 2 if library == "torch" else -2
    tree = awkward(to_device(host), step)
    frame = treepack.pack(tree)
    assert_same(treepack.unpack(frame), awkward(host, step))
    request.getfixturevalue("broken_compiler")
    assert "cannot load its gather kernel" in only_warning(lambda: every_way(tree, frame))
    assert_on_device(treepack.unpack(treepack.pack(own(host)), device="cuda"), host)


@pytest.mark.filterwarnings("ignore:treepack cannot load")
@cupy_only
def test_without_the_kernel_a_wide_view_comes_in_parts_and_in_order(broken_compiler):
    host, stream = random((40, MB), np.uint8), side_stream()
    array = to_device(host)
    assert_same(treepack.unpack(treepack.pack(array[::-3, ::1001])), host[::-3, ::1001])
    delay(stream)
    overwrite(array, 3, stream)
    frame = treepack.pack(array[:, 5], stream=stream)
    assert_same(treepack.unpack(frame), filled(host[:, 5], 3))


@pytest.fixture
def no_backend(monkeypatch, fresh_warnings):
    """A function after which the library still reaches the GPU, but treepack's driver does not."""

    def refuse():
        raise DriverError("libcuda.so.1 cannot be loaded", 303)

    def begin():
        monkeypatch.setattr(_native, "cuda_driver", refuse)
        monkeypatch.setattr(_native, "cuda_devices_in_use", lambda: None)

    yield begin
    monkeypatch.undo()


def test_without_the_backend(host, no_backend, library):
    def both_ways():
        delay(stream)
        overwrite(arrays, 5, stream)
        assert treepack.pack(tree, stream=stream) == frame
        every_way(tree, frame)
        for options in {}, {"copy": True}, {"non_blocking": True, "stream": stream}:
            back = treepack.unpack(treepack.pack(own(host)), device="cuda", **options)
            assert_on_device(back, host)

    arrays, stream = to_device(host), side_stream()
    tree = awkward(arrays)
    frame = treepack.pack(awkward(to_device(filled(host, 5))))
    no_backend()
    assert "cannot start CUDA's driver" in only_warning(both_ways)


@standin_only
def test_a_block_is_never_reused_if_its_copy_cannot_be_waited_for(host, monkeypatch):
    monkeypatch.setattr(_pipeline, "_abandoned", set())
    tree, stream = to_device(host[0]), side_stream()
    with (
        STANDIN.failing("cuEventRecord", LAUNCH_FAILURE),
        STANDIN.failing("cuStreamSynchronize", LAUNCH_FAILURE),
        pytest.raises(treepack.PackError, match="cuEventRecord failed with CUDA_ERROR_LAUNCH"),
    ):
        treepack.pack(tree, stream=stream)
    # With the same block, this copy would race with the one that is still queued.
    other = filled(host[0], 1)
    assert_same(treepack.unpack(treepack.pack(to_device(other))), other)
    _pipeline._abandoned.pop().close()


@standin_only
def test_without_pinned_memory(host, fresh_warnings):
    def both_ways():
        every_way(tree, frame)
        assert_on_device(treepack.unpack(treepack.pack(own(host)), device="cuda"), host)

    tree = awkward(to_device(host))
    frame = treepack.pack(tree)
    configure(pinned_bytes=0)
    configure()
    with STANDIN.failing("cuMemHostRegister", OUT_OF_MEMORY):
        assert "cannot pin host memory" in only_warning(both_ways)
        assert not is_pinned(pinned_buffer(100))


@standin_only
def test_a_full_device_still_packs(host):
    tree = awkward(to_device(host))
    frame, large = treepack.pack(tree), treepack.pack(own(random(MB)))
    empty_caches()
    # Each library keeps its spare memory by stream, so a new stream has none.
    with using(side_stream()), STANDIN.failing("cuMemAlloc", OUT_OF_MEMORY):
        every_way(tree, frame)
        with pytest.raises((MemoryError, RuntimeError), match="(?i)out of memory"):
            treepack.unpack(large, device="cuda")


def failing_after(count, error):
    """A function that returns `count` times, and then raises `error` once."""
    calls = itertools.count()

    def fail():
        if next(calls) == count:
            raise error

    return fail


def fail_at(monkeypatch, owner, name, count, error):
    """The call of `owner.name` after `count` others raises `error`."""
    function, fail = getattr(owner, name), failing_after(count, error)
    monkeypatch.setattr(owner, name, lambda *arguments: (fail(), function(*arguments))[1])


@contextlib.contextmanager
def failing_host_copy(count, error):
    raised = KeyboardInterrupt() if error == INTERRUPT else MemoryError()
    with pytest.MonkeyPatch.context() as patch:
        before_host_copy(patch, failing_after(count, raised))
        yield


def failing_transfer(count, error):
    return STANDIN.failing("cuMemcpy", error, after=count, times=1)


@pytest.mark.parametrize("error", [INTERRUPT, LAUNCH_FAILURE], ids=["ctrl-c", "error"])
@pytest.mark.parametrize(
    "failing", [pytest.param(failing_transfer, marks=standin_only), failing_host_copy]
)
@pytest.mark.parametrize("call", ["pack", "pack_async", "unpack"])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_an_exception_midway_leaves_nothing_behind(count, call, failing, error):
    host, stream = [random(192 * KB, np.uint8), rows(60)], side_stream()
    tree, frame = to_device(host), treepack.pack(own(host))
    configure(pinned_bytes=128 * KB)
    calls = {
        "pack": lambda: treepack.pack(tree, stream=stream),
        "pack_async": lambda: pack_async(tree, stream=stream).result(),
        "unpack": lambda: treepack.unpack(frame, device="cuda", stream=stream),
    }
    calls[call]()
    delay(stream)
    errors = RuntimeError, MemoryError, treepack.TreepackError
    with failing(count, error), pytest.raises(KeyboardInterrupt if error == INTERRUPT else errors):
        calls[call]()
    # An upload has a stream of its own. A copy that is left on it races with the last line's.
    assert call == "unpack" or stream.done
    blocks = [_pinned.CACHE.lend(0, 64 * KB) for _ in range(2)]
    assert None not in blocks
    for block in blocks:
        _pinned.CACHE.take_back(block)
    assert_same(treepack.unpack(treepack.pack(tree)), host)


@cupy_only
def test_a_failure_to_make_the_views_waits_for_the_upload(host, monkeypatch):
    frame, stream = treepack.pack(host), side_stream()
    treepack.unpack(frame, device="cuda", stream=stream)
    delay(stream)
    with monkeypatch.context() as patch:
        fail_at(patch, cupy, "ndarray", 1, KeyboardInterrupt())
        with pytest.raises(KeyboardInterrupt):
            treepack.unpack(frame, device="cuda", stream=stream)
    # This takes the same blocks, so it would race with a copy that was left in flight.
    assert_same(treepack.unpack(treepack.pack(to_device(filled(host, 1)))), filled(host, 1))
    assert_on_device(treepack.unpack(frame, device="cuda", stream=stream), host)


@standin_only
def test_a_failure_on_one_device_waits_for_the_other():
    first = to_device(random(100 * KB))
    with cupy.cuda.Device(1):
        second = to_device(random(100 * KB))
    with failing_transfer(1, INTERRUPT), pytest.raises(KeyboardInterrupt):
        treepack.pack([first, second])
    assert cupy.cuda.Stream.null.done
    with cupy.cuda.Device(1):
        assert cupy.cuda.Stream.null.done


@pytest.mark.parametrize("tree", [np.arange(3), "no arrays"])
def test_a_bad_device(tree):
    frame = treepack.pack(own(tree))
    with pytest.raises(UnpackError, match="no device cuda:99; this process has .*cuda:0"):
        treepack.unpack(frame, device="cuda:99")
    with pytest.raises(UnpackError, match="no device cuda:99"):
        treepack.read(file := io.BytesIO(frame), device="cuda:99")
    assert file.tell() == 0


WITH_ONE_DEVICE = """
import treepack
try:
    treepack.load(sys.argv[1], device="source")
except treepack.UnpackError as error:
    print(error)
device.assert_on_device(treepack.load(sys.argv[1], device="cuda"), device.random(3))
"""


@two_devices
def test_a_source_device_that_is_not_here(library, tmp_path):
    with cupy.cuda.Device(1):
        treepack.save(to_device(random(3)), path := tmp_path / "tree")
    output = run_python(entering(library) + WITH_ONE_DEVICE, path, CUDA_VISIBLE_DEVICES="0")
    assert "no device cuda:1; this process has only cuda:0" in output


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


@pytest.mark.parametrize("machine", [NO_GPU, NO_DRIVER], ids=["no GPU", "no driver"])
def test_without_a_gpu(machine, tmp_path):
    if machine is NO_DRIVER and cupy.__version__ < "13":
        pytest.skip("this CuPy cannot be imported without a driver")
    treepack.save(to_device(np.arange(3)), path := tmp_path / "tree")
    values, *errors = run_python(OPEN_WITHOUT_A_GPU, path, **machine).splitlines()
    assert values == "[0, 1, 2]"
    assert ["nvidia-smi lists one" in error for error in errors] == [True] * 3


@cupy_only
def test_without_cupy(tmp_path):
    treepack.save(to_device(np.arange(3)), path := tmp_path / "tree")
    output = run_python("sys.modules['cupy'] = None" + OPEN_WITHOUT_A_GPU, path).splitlines()
    advice = "pip install '.[cuda12]' or '.[cuda13]' in a clone of treepack"
    assert output[0] == "[0, 1, 2]"
    assert [advice in error for error in output[1:3]] == [True] * 2


AFTER_A_FORK = """
import os, numpy as np, treepack
frame = treepack.pack(device.own(np.arange(3)))
treepack.unpack(frame, device="cuda")
if not os.fork():
    try:
        treepack.unpack(frame, device="cuda")
    except treepack.UnpackError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


def test_a_forked_child_is_told_why(library):
    assert "not forked after using CUDA" in run_python(entering(library) + AFTER_A_FORK)


HOST_WORK = """
import ctypes, os, numpy as np, treepack, treepack.cuda
def state():
    try:
        ask = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY).cuCtxGetCurrent
    except (OSError, AttributeError):
        return "not loaded"
    # This fails until the driver has been started.
    context = ctypes.c_void_p()
    return ask(ctypes.byref(context)), context.value
before = state()
tree = {"x": np.arange(5), "y": [np.ones(2)]}
treepack.unpack(treepack.pack(tree), device="source")
treepack.unpack(treepack.cuda.pack_async(tree).result())
if "cupy" in sys.modules:
    treepack.pack(tree, stream=cupy.cuda.Stream.null)
with treepack.Executor(1) as pool:
    pool.submit(len, tree).result()
treepack.cuda.configure(pinned_bytes=0)
treepack.load(sys.argv[1])
with treepack.Channel(pinned=True) as channel:
    channel.put(np.ones(1 << 20))
    channel.get()
print("cupy" in sys.modules, state() == before)
"""


@cupy_only
@pytest.mark.parametrize("imported", [False, True])
def test_host_work_never_starts_cuda(imported, tmp_path):
    """Importing CuPy may load the driver, so its state is compared with that after the import."""
    treepack.save(to_device(np.arange(3)), tmp_path / "tree")
    output = run_python("import cupy" * imported + HOST_WORK, tmp_path / "tree")
    assert output.split() == [str(imported), "True"]


def test_a_call_during_graph_capture_is_refused(host):
    tree, frame, stream = to_device(host), treepack.pack(own(host)), side_stream()
    with using(stream), capturing(stream):
        for pack in treepack.pack, pack_async:
            with pytest.raises(treepack.PackError, match="graph is being captured"):
                pack(tree)
        with pytest.raises(UnpackError, match="graph is being captured"):
            treepack.unpack(frame, device="cuda")
    assert_same(treepack.unpack(treepack.pack(tree, stream=stream)), host)


def test_a_pending_future_and_a_capture_leave_each_other_alone(host):
    tree, stream, captured = to_device(host), side_stream(), side_stream()
    pack_async(tree, stream=stream).result()
    # In this mode, a wait on any thread fails the capture.
    captured.begin_capture(runtime.streamCaptureModeGlobal)
    try:
        # The block and the scratch memory are those of the first call.
        frame = pack_async(tree, stream=stream).result()
    finally:
        captured.end_capture()
    assert_same(treepack.unpack(frame), host)


@cupy_only
def test_a_call_on_the_legacy_stream_that_would_join_a_capture_is_refused(host):
    tree = to_device(host)
    with capturing(cupy.cuda.Stream()), pytest.raises(treepack.PackError, match="being captured"):
        treepack.pack(tree)


@pytest.mark.parametrize("parts", [[(0, 64), (64, 960)], [(0, 64), (960, 64)]], ids=["two", "ends"])
def test_a_buffer_that_is_pinned_in_parts(parts):
    host, pages = random(KB * KB - 4 * KB, np.uint8), mmap.mmap(-1, KB * KB)
    start = address_of(pages)
    for offset, size in parts:
        runtime.hostRegister(start + offset * KB, size * KB, 1)
    try:
        treepack.pack_into(to_device(host), pages)
        assert_on_device(treepack.unpack(pages, device="cuda"), host)
    finally:
        for offset, _ in parts:
            runtime.hostUnregister(start + offset * KB)
