"""The stand-in must catch the mistakes that it is there to catch."""

import cupy
import numpy as np
import pytest

from gpu import STANDIN
from gpu.device import filled, overwrite, random, side_stream, standin_only, to_device, to_host
from support.compare import assert_same
from treepack._libraries.cupy._gather import kernel_for

pytestmark = standin_only


def take_faults():
    cupy.cuda.runtime.deviceSynchronize()
    faults = list(STANDIN.faults)
    STANDIN.faults.clear()
    return faults


def test_work_runs_only_when_waited_for():
    host, stream = random(100), side_stream()
    array = to_device(host)
    overwrite(array, 7, stream)
    assert_same(to_host(array), host)
    assert take_faults() == ["memset races with copy"]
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
    assert take_faults() == (["memset races with memset"] if non_blocking else [])


def test_a_pinned_source_is_read_late_and_a_pageable_one_at_once():
    pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(512), np.uint8)
    for source, expected in (pinned, 2), (pinned.copy(), 1):
        array = cupy.empty(512, np.uint8)
        source[:] = 1
        array.data.copy_from_host_async(source.ctypes.data, 512)
        source[:] = 2
        assert set(array.get().tolist()) == {expected}


def test_a_copy_out_of_bounds():
    memory = cupy.cuda.Memory(4096)
    cupy.cuda.MemoryPointer(memory, 8).memset_async(0, 4096)
    assert take_faults() == ["a copy out of bounds"]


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
    kernel_for(0)((1,), (32,), (table.data, target.data))
    assert take_faults() == faults
