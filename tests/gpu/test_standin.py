"""The stand-in must catch the mistakes that it is there to catch."""

import ctypes
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t

import cupy
import numpy as np
import pytest
from cupy.cuda import runtime

from gpu import LIBRARIES, STANDIN
from gpu.device import (
    filled,
    overwrite,
    random,
    run_python,
    side_stream,
    standin_only,
    to_device,
    to_host,
)
from support.compare import assert_same

pytestmark = standin_only

INVALID_VALUE, INVALID_CONTEXT, NEWER_PTX, INVALID_HANDLE, UNSAFE = 1, 201, 222, 400, 900
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
# The stand-in reads only the head of a module and the names in it.
PTX = b".version 7.8\n.target sm_75\n.visible .entry gather() {}"


def driver(name, *arguments):
    """The status of a call of the driver. Integers are passed as pointers."""
    values = (c_size_t(value) if type(value) is int else value for value in arguments)
    return getattr(STANDIN.driver, name)(*values)


def on_a_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def load_kernel():
    module, function = c_size_t(), c_size_t()
    runtime.free(0)
    assert driver("cuModuleLoadData", byref(module), PTX) == 0
    assert driver("cuModuleGetFunction", byref(function), module, b"gather") == 0
    return function


def launch(function, table=0, buffer=0, *, blocks=1, threads=32, stream=0):
    values = c_size_t(table), c_size_t(buffer)
    arguments = (c_size_t * 2)(*map(ctypes.addressof, values))
    return driver("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, 0)


def test_work_runs_only_when_waited_for():
    host, stream = random(100), side_stream()
    array = to_device(host)
    overwrite(array, 7, stream)
    assert_same(to_host(array), host)
    assert STANDIN.take_faults() == ["memset races with copy"]
    assert_same(to_host(array), filled(host, 7))


def test_an_event_holds_only_the_work_before_it():
    first, second = to_device([random(100), random(100)])
    producer, consumer = side_stream(), side_stream()
    overwrite(first, 1, producer)
    consumer.wait_event(producer.record())
    overwrite(second, 2, producer)
    fetched = first.get(consumer)
    consumer.synchronize()
    assert_same(fetched, filled(random(100), 1))
    assert not producer.done


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("legacy_first", [False, True])
def test_the_legacy_stream_takes_turns_with_blocking_streams(non_blocking, legacy_first):
    array = to_device(random(100))
    streams = [cupy.cuda.Stream(non_blocking=non_blocking), cupy.cuda.Stream.null]
    for stream in reversed(streams) if legacy_first else streams:
        overwrite(array, 1, stream)
    assert STANDIN.take_faults() == (["memset races with memset"] if non_blocking else [])


def test_a_pinned_source_is_read_late_and_a_pageable_one_at_once():
    pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(512), np.uint8)
    for source, expected in (pinned, 2), (pinned.copy(), 1):
        array = cupy.empty(512, np.uint8)
        source[:] = 1
        array.data.copy_from_host_async(source.ctypes.data, 512)
        source[:] = 2
        assert set(array.get().tolist()) == {expected}


def test_a_race_is_found_even_if_the_work_ran_in_the_hoped_for_order():
    array, first, second = to_device(random(100)), side_stream(), side_stream()
    overwrite(array, 1, first)
    overwrite(array, 2, second)
    first.synchronize()
    assert STANDIN.take_faults() == ["memset races with memset"]
    for stream in first, second:
        overwrite(array, 3, stream)
        stream.synchronize()
    assert not STANDIN.take_faults()


def test_a_bad_copy():
    memory, host = cupy.cuda.Memory(4096), np.zeros(4096, np.uint8)
    assert driver("cuMemcpyAsync", host.ctypes.data, memory.ptr + 8, 4096, 0) == INVALID_VALUE
    assert driver("cuMemcpyHtoDAsync_v2", host.ctypes.data, memory.ptr, 8, 0) == INVALID_VALUE
    with cupy.cuda.Device(1):
        driver("cuMemcpyAsync", host.ctypes.data, memory.ptr, 8, 0)
    assert STANDIN.take_faults() == [
        "cuMemcpyAsync: a copy out of bounds",
        "cuMemcpyHtoDAsync_v2: a copy in the wrong direction",
        "a copy of another device's memory",
    ]


def test_the_host_cannot_read_device_memory():
    code = "import ctypes, cupy; ctypes.string_at(cupy.cuda.alloc(8).ptr, 1)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGSEGV


def test_a_child_has_the_stand_in_and_reports_its_faults():
    run_python("import ctypes; ctypes.CDLL('libcuda.so.1').cuGraphLaunch()")
    assert STANDIN.take_faults() == ["cuGraphLaunch is not modelled"]


def test_a_new_thread_has_no_context():
    stream = side_stream()
    assert on_a_new_thread(driver, "cuStreamSynchronize", stream.ptr) == INVALID_CONTEXT
    assert STANDIN.take_faults() == ["cuStreamSynchronize: no context is current"]


def test_handles_belong_to_their_context():
    event, stream, function = cupy.cuda.Event(), side_stream(), load_kernel()
    with cupy.cuda.Device(1):
        assert driver("cuEventRecord", event.ptr, 0) == INVALID_HANDLE
        assert launch(function) == launch(load_kernel(), stream=stream.ptr) == INVALID_HANDLE
        assert driver("cuStreamWaitEvent", 0, event.ptr, 0) == 0
    destroyed = stream.ptr
    del stream
    assert driver("cuStreamQuery", destroyed) == INVALID_HANDLE
    assert len(STANDIN.take_faults()) == 4


@pytest.mark.parametrize("size", [{"blocks": 0}, {"blocks": 1 << 31}, {"threads": 1025}], ids=str)
def test_a_bad_launch(size):
    assert launch(load_kernel(), **size) == INVALID_VALUE
    assert STANDIN.take_faults() == ["cuLaunchKernel: a bad grid or block"]


def test_ptx_that_is_newer_than_the_driver():
    runtime.free(0)
    assert driver("cuModuleLoadData", byref(c_size_t()), PTX.replace(b"7.8", b"99.0")) == NEWER_PTX


@pytest.mark.parametrize(
    ("capture", "thread", "status"),
    [
        (GLOBAL, GLOBAL, UNSAFE),
        (GLOBAL, THREAD_LOCAL, 0),
        (GLOBAL, RELAXED, 0),
        (RELAXED, GLOBAL, 0),
    ],
)
def test_an_unsafe_call_on_another_thread_breaks_a_capture(capture, thread, status):
    def wait():
        runtime.setDevice(0)
        driver("cuThreadExchangeStreamCaptureMode", byref(ctypes.c_int(thread)))
        return driver("cuEventSynchronize", event.ptr)

    stream, event = side_stream(), side_stream().record()
    stream.begin_capture(capture)
    found = on_a_new_thread(wait)
    is_broken = driver("cuStreamEndCapture", stream.ptr, byref(c_size_t())) != 0
    assert (found, is_broken) == (status, bool(status))


@pytest.mark.skipif("torch" not in LIBRARIES, reason="needs torch")
def test_torch_s_kernels_run_late_on_the_same_machine():
    import torch

    tensor, stream = torch.arange(4, device="cuda"), torch.cuda.Stream()
    torch.cuda.current_stream().synchronize()
    with torch.cuda.stream(stream):
        tensor[::2].add_(10)
    assert cupy.asarray(tensor).get().tolist() == [0, 1, 2, 3]
    assert set(STANDIN.take_faults()) == {"kernel races with copy"}
    assert tensor.tolist() == [10, 1, 12, 3]


@pytest.mark.parametrize(
    ("size", "hint", "faults"),
    [
        (32, 1, []),
        (32, 16, ["the kernel made a misaligned access"]),
        (4096, 1, ["the kernel made an access out of bounds"]),
    ],
)
def test_the_twin_checks_each_access(size, hint, faults):
    source, target = cupy.cuda.Memory(4096), cupy.empty(4096, np.uint8)
    # Rows of 16 bytes, 17 apart.
    table = to_device(np.array([source.ptr, 0, size, 0, 5, 2, hint, 16, 1, 256, 17]))
    assert launch(load_kernel(), table.data.ptr, target.data.ptr) == 0
    assert STANDIN.take_faults() == faults
