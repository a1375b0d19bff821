"""Arrays of other libraries, reached through DLPack or `__cuda_array_interface__`."""

import gc
import weakref

import cupy
import ml_dtypes
import numpy as np
import pytest

import treepack
from gpu.device import (
    KB,
    assert_on_device,
    delay,
    filled,
    hardware_only,
    held,
    overwrite,
    random,
    side_stream,
    to_device,
    two_devices,
)
from support.compare import assert_same
from treepack import PackError
from treepack._arrays import capsule
from treepack.cuda import pack_async, pinned_buffer


class ByDLPack:
    """An array that was last written on `stream`."""

    def __init__(self, array, stream=cupy.cuda.Stream.null):
        self.array, self.stream = array, stream

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        with cupy.cuda.Device(self.__dlpack_device__()[1]), self.stream:
            return self.array.__dlpack__(**options)


class ByInterface:
    def __init__(self, array, stream=None):
        self.array, self.stream = array, stream

    @property
    def __cuda_array_interface__(self):
        array = self.array
        return {
            "data": (array.data.ptr, False),
            "shape": array.shape,
            "strides": None if array.flags.c_contiguous else array.strides,
            "typestr": array.dtype.str,
            "descr": array.dtype.descr,
            "stream": self.stream and self.stream.ptr,
            "version": 3,
        }


class Lender:
    def __init__(self, interface, dtype=None):
        self.__cuda_array_interface__, self.dtype = interface, dtype


each_protocol = pytest.mark.parametrize("wrap", [ByDLPack, ByInterface])


@each_protocol
def test_they_return_as_plain_arrays(wrap):
    def views(array):
        return [array, array.T, array[::2, 1:], array[:0], array[3, 4, ...]]

    host = random((20, 30))
    frame = treepack.pack([wrap(view) for view in views(to_device(host))])
    assert_same(treepack.unpack(frame), views(host))
    assert_on_device(treepack.unpack(frame, device="source"), views(host))


@pytest.mark.skipif(cupy.__version__ < "14", reason="an older CuPy's DLPack has no bfloat16")
def test_bfloat16_by_dlpack():
    host = random(9, ml_dtypes.bfloat16)
    assert_same(treepack.unpack(treepack.pack(ByDLPack(to_device(host)))), host)


@each_protocol
@pytest.mark.parametrize("named", [False, True])
def test_the_producer_is_waited_for(wrap, named):
    host, producer = random(100 * KB), side_stream()
    array = to_device(host)
    treepack.pack(array)
    delay(producer)
    overwrite(array, 1, producer)
    frame = treepack.pack(wrap(array, producer), stream=side_stream() if named else None)
    assert_same(treepack.unpack(frame), filled(host, 1))


def test_the_producer_does_not_overtake_pack_async():
    host, producer, stream = random(100 * KB), side_stream(), side_stream()
    array = to_device(host)
    treepack.pack(array)
    with held(stream):
        future = pack_async(ByInterface(array, producer), stream=stream)
        overwrite(array, 2, producer)
    producer.synchronize()
    assert_same(treepack.unpack(future.result()), host)


@each_protocol
def test_pack_async_neither_waits_for_the_producer_nor_drops_its_memory(wrap):
    host, producer = random(100 * KB), side_stream()
    foreign = wrap(to_device(host), producer)
    treepack.pack(foreign)
    with held(producer):
        future, array = pack_async(foreign), weakref.ref(foreign.array)
        del foreign
        gc.collect()
        assert array() is not None
    assert_same(treepack.unpack(future.result()), host)


def test_a_host_array_is_refused():
    with pytest.raises(PackError, match="numpy.from_dlpack"):
        treepack.pack(ByDLPack(random((6, 5))))


def test_a_dtype_that_dlpack_lacks_comes_through_numpy():
    class Convertible(ByDLPack):
        dtype = np.dtype(ml_dtypes.float8_e5m2)

        def __array__(self, dtype=None, copy=None):
            return self.array.get()

    host = random(7, Convertible.dtype)
    assert_same(treepack.unpack(treepack.pack(Convertible(to_device(host)))), host)
    with pytest.raises(PackError, match=r"tree\[0\].*is not supported"):
        treepack.pack([ByDLPack(to_device(host))])


def test_another_kind_of_device_is_refused():
    class OnMetal(ByDLPack):
        def __dlpack_device__(self):
            return 8, 0

    with pytest.raises(PackError, match=r"tree\[0\].*neither the host nor CUDA"):
        treepack.pack([OnMetal(None)])


def test_a_mask_is_not_dropped():
    class Masked(ByInterface):
        @property
        def __cuda_array_interface__(self):
            return super().__cuda_array_interface__ | {"mask": self.array}

    with pytest.raises(PackError, match="masked"):
        treepack.pack(Masked(to_device(random(4, bool))))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize("platform", [pytest.param("gpu", marks=hardware_only), "cpu"])
def test_jax(platform, dtype, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if platform == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA plugin")
    ones = jax.device_put(np.ones((2048, 2048), np.float32), jax.devices(platform)[0])
    for stream in None, side_stream():
        # JAX returns before the product is computed.
        array = (ones @ ones / 1024).astype(dtype)
        frame = treepack.pack(array, stream=stream)
        assert_same(np.asarray(treepack.unpack(frame)), np.full((2048, 2048), 2, dtype))


def test_jax_without_its_cpu_backend(monkeypatch):
    """This is what `JAX_PLATFORMS=cuda` does to `jax.devices`."""
    jax = pytest.importorskip("jax")

    def devices(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return jax.local_devices()

    monkeypatch.setattr(jax, "devices", devices)
    host = random(9)
    back = treepack.unpack(treepack.pack(host), arrays="jax")
    assert isinstance(back, jax.Array)
    assert_same(np.asarray(back), host)


@two_devices
@each_protocol
def test_an_array_on_another_device_is_read_where_it_is(wrap):
    host = random((300, 200))
    with cupy.cuda.Device(1):
        array = to_device(host)
    pool = cupy.get_default_memory_pool()
    before = pool.total_bytes()
    frame = treepack.pack([wrap(array), wrap(array[::2])])
    assert (pool.total_bytes(), cupy.cuda.runtime.getDevice()) == (before, 0)
    assert_on_device(treepack.unpack(frame, device="source"), [host, host[::2]], device=1)


def test_an_array_in_mapped_host_memory():
    grid, stream = np.frombuffer(pinned_buffer(240_000), "f4").reshape(300, 200), side_stream()
    grid[:] = random(grid.shape)

    views = [grid, grid[::2, 1:], *grid[:40]]
    lenders = [Lender(view.__array_interface__ | {"stream": stream.ptr}) for view in views]
    assert_same(treepack.unpack(treepack.pack(lenders)), views)


def test_the_interface_of_a_dtype_that_it_has_no_letter_for():
    structured, narrow = random(9, "i4,f4"), random(9, ml_dtypes.bfloat16)
    memory = to_device(structured.view("u1"))

    data = {"data": (memory.data.ptr, False)}
    back = treepack.unpack(treepack.pack(Lender(structured.__array_interface__ | data)))
    assert_same(back, structured)
    back = treepack.unpack(treepack.pack(Lender(narrow.__array_interface__ | data, narrow.dtype)))
    assert_same(back, structured.view(narrow.dtype)[:9])


@pytest.mark.parametrize(
    ("code", "dtype"), [(4, ml_dtypes.bfloat16), (10, ml_dtypes.float8_e4m3fn), (3, np.uint16)]
)
def test_a_dlpack_dtype_that_cupy_may_lack(code, dtype):
    class Relabelled(ByDLPack):
        def __dlpack__(self, stream):
            made = self.array.__dlpack__(stream=stream)
            capsule._Tensor.from_address(capsule._pointer_in(made, b"dltensor")).code = code
            return made

    host = random((9, 4), dtype)
    array = Relabelled(to_device(host.view(f"u{host.itemsize}"))[::2])
    if dtype is np.uint16:
        with pytest.raises(PackError, match="dtype 3, of 1 x 16 bits, is not supported"):
            treepack.pack(array)
    else:
        assert_same(treepack.unpack(treepack.pack(array)), host[::2])
