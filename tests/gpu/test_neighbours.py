"""A call leaves the caller's streams, devices and allocator as it found them."""

from types import SimpleNamespace

import cupy
import pytest

import treepack
from gpu.device import (
    KB,
    assert_on_device,
    assert_same,
    delay,
    each_library,
    entering,
    filled,
    held,
    overwrite,
    own,
    random,
    rows,
    run_python,
    side_stream,
    standin_only,
    to_device,
    two_devices,
)
from treepack.cuda import pack_async


@pytest.fixture
def host():
    return [random(100 * KB), rows(50)]


@pytest.mark.parametrize("named", [False, True])
def test_a_stream_from_use_stays_current(host, named):
    tree, stream, other = to_device(host), side_stream(), side_stream() if named else None
    with side_stream():
        stream.use()
        treepack.unpack(treepack.pack(tree, stream=other), device="cuda", stream=other)
        assert cupy.cuda.get_current_stream() is stream
        delay(stream)
        overwrite(tree, 1, stream)
        assert_same(treepack.unpack(treepack.pack(tree)), filled(host, 1))


@each_library
def test_a_stream_that_does_not_tell_its_device(host):
    tree, stream = to_device(host), side_stream()
    bare = SimpleNamespace(cuda_stream=stream.ptr)
    delay(stream)
    overwrite(tree, 2, stream)
    frame = treepack.pack(tree, stream=bare)
    assert_on_device(treepack.unpack(frame, device="cuda", stream=bare), filled(host, 2))


@pytest.mark.parametrize("pooled", [False, True])
def test_an_allocator_that_zeroes_on_its_own_stream(host, pooled):
    """As thinc's `use_pytorch_for_gpu_memory` does, inside a pool."""
    theirs, ours, tree = side_stream(), side_stream(), to_device(host)

    def allocate(size):
        with theirs:
            memory = cupy.get_default_memory_pool().malloc(size)
        delay(theirs)
        memory.memset_async(0, size, theirs)
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(memory.ptr, size, memory, 0), 0)

    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool(allocate).malloc if pooled else allocate):
        back = treepack.unpack(treepack.pack(tree, stream=ours), device="cuda", stream=ours)
    theirs.synchronize()
    assert_on_device(back, host)


def test_the_gathered_bytes_are_kept_until_they_have_come_down(host):
    tree, stream, pool = to_device(host), side_stream(), cupy.get_default_memory_pool()
    pack_async(tree, stream=stream).result()
    before = pool.used_bytes()
    with held(stream):
        future = pack_async(tree, stream=stream)
        assert pool.used_bytes() > before
    assert_same(treepack.unpack(future.result()), host)
    assert pool.used_bytes() == before


ON_THE_SECOND_DEVICE = """
import cupy, treepack, treepack.cuda
from gpu import STANDIN
host = [device.random(100_000), device.rows(50)]
tree = treepack.unpack(treepack.pack(device.own(host)), device="cuda:1")
assert treepack.pack(tree) == treepack.cuda.pack_async(tree).result()
stream = treepack.cuda._driver.own_stream(1, "tasks")[1]
tree = treepack.unpack(treepack.pack(tree, stream=stream), device="cuda", stream=stream)
tree = treepack.unpack(treepack.pack(tree), device="source", non_blocking=True)
treepack.cuda.pinned_buffer(1)
with treepack.Channel(pinned=True) as channel:
    channel.put(tree)
    back = channel.get(device="source")
device.assert_same(treepack.unpack(treepack.pack(back)), host)
treepack.cuda.configure(pinned_bytes=0)
# torch puts off telling CUDA of a device that has no context.
current = device.TENSORS.torch.cuda.current_device() if device.TENSORS else cupy.cuda.Device().id
print(STANDIN.contexts, current)
"""


@standin_only
@each_library
def test_work_on_one_device_makes_no_context_on_another(library):
    assert run_python(entering(library) + ON_THE_SECOND_DEVICE) == "{1} 0\n"


@two_devices
@each_library
@pytest.mark.parametrize(("current", "used"), [(0, 1), (1, 0)])
def test_the_current_device_stays(host, current, used):
    with cupy.cuda.Device(current):
        tree = treepack.unpack(treepack.pack(own(host)), device=f"cuda:{used}")
        assert_same(treepack.unpack(treepack.pack(tree)), host)
        assert cupy.cuda.runtime.getDevice() == current
