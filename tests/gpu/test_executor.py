"""`Executor`'s arguments and results arrive on the device that they left."""

import multiprocessing

import cupy
import numpy as np
import pytest

from gpu import device
from gpu.device import (
    as_arrays,
    assert_on_device,
    assert_same,
    capturing,
    cupy_only,
    delay,
    each_library,
    filled,
    overwrite,
    random,
    side_stream,
    to_device,
    to_host,
    two_devices,
    using,
)
from treepack import Executor
from treepack.cuda._handover import mark_current_streams, ordered_after

pytestmark = each_library


@pytest.fixture
def pool(library):
    setup = exec, [device.entering(library), {}]
    with Executor(1, multiprocessing.get_context("spawn"), *setup) as pool:
        yield pool


def inspect(tree, host):
    """Where the argument is, what it holds, and the same as a result."""
    return as_arrays(tree)["x"].device.id, to_host(tree), tree, type(host)


def test_arrays_stay_where_they_were(pool):
    for size in 0, 10, 300_000:
        host = {"x": random(size)}
        number, seen, returned, kind = pool.submit(inspect, to_device(host), host["x"]).result()
        assert (number, kind) == (0, np.ndarray)
        assert_same(seen, host)
        assert_on_device(returned, host)


@two_devices
def test_on_the_second_device(pool):
    host = {"x": random(1000)}
    with cupy.cuda.Device(1):
        tree = to_device(host)
    number, _, returned, _ = pool.submit(inspect, tree, None).result()
    assert number == 1
    assert_on_device(returned, host, device=1)


def test_arguments_follow_the_submitter_s_stream(pool):
    host, stream = {"x": random(1000)}, side_stream()
    tree = to_device(host)
    with using(stream):
        delay(stream)
        overwrite(tree, 7, stream)
        future = pool.submit(to_host, tree)
    assert_same(future.result(), filled(host, 7))
    # `map` submits the second task later, under another stream.
    trees = to_device([host, host])
    with using(stream):
        results = pool.map(to_host, written(trees, stream), buffersize=1)
    assert_same(list(results), [host, filled(host, 8)])


def written(trees, stream):
    """The two trees, of which the second is still being written."""
    delay(stream)
    overwrite(trees[1], 8, stream)
    return iter(trees)


@cupy_only
def test_packing_a_task_leaves_a_later_capture_alone():
    stream = cupy.cuda.Stream()
    with using(stream):
        marks = mark_current_streams()
    with capturing(stream), ordered_after(marks):
        assert cupy.cuda.get_current_stream().ptr not in (0, stream.ptr)
