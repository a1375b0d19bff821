"""How many transfers, waits and allocations staging takes, counted inside the stand-in."""

import gc

import numpy as np
import pytest

import treepack
from gpu import STANDIN
from gpu.device import (
    KB,
    MB,
    as_arrays,
    assert_on_device,
    assert_same,
    before_host_copy,
    counting,
    each_library,
    empty_caches,
    is_pinned,
    pinned_bytes,
    random,
    rows,
    standin_only,
    to_device,
)
from treepack.cuda import configure, pack_async, pinned_buffer

pytestmark = each_library

MANY = {
    "ragged": lambda: [row for row in rows(11_000) if len(row)][:10_000],
    "images": lambda: [random((3 + index % 5, 1 + index % 7), "u1") for index in range(10_000)],
    "named": lambda: {f"{index}": random(3, "bhif"[index % 4]) for index in range(10_000)},
}


@standin_only
@pytest.mark.parametrize("kind", MANY)
def test_ten_thousand_small_arrays(kind):
    host = MANY[kind]()
    tree, buffer = to_device(host), pinned_buffer(4 * MB)
    gc.collect()
    with counting() as down:
        frame = treepack.pack(tree)
    with counting() as down_pinned:
        treepack.pack_into(tree, buffer)
    with counting() as up:
        back = treepack.unpack(frame, device="cuda")
    with counting() as up_pinned:
        treepack.unpack(buffer, device="cuda")
    for counts in down, down_pinned, up, up_pinned:
        assert 1 <= counts["transfers"] <= 4
        assert 1 <= counts["waits"] <= 2
    assert down["launches"] == down_pinned["launches"] == 1
    assert_same(treepack.unpack(frame), host)
    assert buffer[: len(frame)] == frame
    assert_on_device(back, host)


@standin_only
def test_many_strided_arrays_take_one_launch():
    host = random((2000, 6, 4))
    tree = [grid[: 2 + index % 5, ::2] for index, grid in enumerate(to_device(host))]
    with counting() as counts:
        frame = treepack.pack(tree)
    assert (counts["launches"], counts["transfers"]) == (1, 2)
    expected = [grid[: 2 + index % 5, ::2] for index, grid in enumerate(host)]
    assert_same(treepack.unpack(frame), expected)


@standin_only
@pytest.mark.parametrize("pack", [treepack.pack, lambda tree: pack_async(tree).result()])
def test_one_scratch_buffer_serves_every_chunk(pack):
    host = random((200, 60_000), np.uint8)
    tree = list(to_device(host))
    configure(pinned_bytes=2 * MB)
    empty_caches()
    before = STANDIN.level("device bytes")
    STANDIN.reset_peak()
    frame = pack(tree)
    # torch's allocator takes 2 MiB at a time.
    assert 0 < STANDIN.level("peak device bytes") - before <= 2 * MB
    assert_same(treepack.unpack(frame), list(host))


@standin_only
def test_a_few_arrays_need_no_kernel():
    tree = to_device([random(size) for size in (5, 50, 500)])
    with counting() as counts:
        treepack.pack(tree)
    assert (counts["launches"], counts["transfers"]) == (0, 3)


@standin_only
def test_repeating_pins_no_new_memory():
    tree = to_device([rows(100), random(MB), random(7 * KB)])
    configure(pinned_bytes=0)
    configure()
    with counting() as first:
        treepack.unpack(treepack.pack(tree), device="cuda")
    with counting() as later:
        for _ in range(3):
            treepack.unpack(treepack.pack(tree), device="cuda")
            pack_async(tree).result()
    assert first["registrations"] > 0
    assert later["registrations"] == later["device allocations"] == 0


@standin_only
def test_a_pinned_buffer_needs_no_staging():
    host, buffer = random(4 * MB), pinned_buffer(17 * MB)
    array = to_device(host)
    configure(pinned_bytes=0)
    configure()
    gc.collect()
    with counting() as counts:
        treepack.pack_into(array, buffer)
        back = treepack.unpack(buffer, device="cuda")
    assert (counts["transfers"], counts["waits"], counts["registrations"]) == (2, 2, 0)
    assert_on_device(back, host)


@standin_only
@pytest.mark.parametrize("budget", [0, 64 * KB, 300 * KB, MB])
def test_pinned_memory_stays_within_the_budget(budget, monkeypatch):
    configure(pinned_bytes=0)
    gc.collect()
    before, peaks = pinned_bytes(), []
    before_host_copy(monkeypatch, lambda: peaks.append(pinned_bytes()))
    configure(pinned_bytes=budget)
    for size in 1, 40 * KB, 20 * KB, MB, 100:
        host = [random(size), rows(40)]
        frame = pack_async(to_device(host)).result()
        assert_on_device(treepack.unpack(frame, device="cuda"), host)
    assert budget / 2 <= max(peaks) - before <= budget
    configure(pinned_bytes=0)
    assert pinned_bytes() == before


@standin_only
def test_chunks_overlap(small_budget, monkeypatch):
    array, queued = to_device(random(4 * 64 * KB, np.uint8)), []
    before_host_copy(monkeypatch, lambda: queued.append(STANDIN.counts["transfers"] - before))
    before = STANDIN.counts["transfers"]
    treepack.pack(array)
    # While the host copies one chunk, the next is already on its way.
    assert queued == [2, 3, 4, 4]


@standin_only
def test_a_pinned_buffer_is_exact_and_lives_as_long_as_its_views():
    gc.collect()
    before = pinned_bytes()
    buffer = pinned_buffer(MB + 64)
    treepack.pack_into(np.arange(9), buffer)
    view = treepack.unpack(buffer)
    del buffer
    assert pinned_bytes() - before == MB + 64
    assert view.tolist() == list(range(9))
    del view
    assert pinned_bytes() == before


def test_pinned_buffer():
    buffer = pinned_buffer(1000)
    assert (len(buffer), buffer.format, buffer.readonly) == (1000, "B", False)
    assert is_pinned(buffer)
    assert len(pinned_buffer(0)) == 0


def test_sizes_are_checked():
    with pytest.raises(ValueError, match="nbytes must be at least 0, not -1"):
        pinned_buffer(-1)
    with pytest.raises(ValueError, match="pinned_bytes must be at least 0"):
        configure(pinned_bytes=-1)
    with pytest.raises(TypeError, match="integer"):
        configure(pinned_bytes=1e9)


@standin_only
@pytest.mark.parametrize("axes", [(0, 3, 1, 2), (3, 2, 1, 0), (1, 0, 2, 3)], ids=str)
def test_a_permuted_array_keeps_its_strides_and_needs_no_kernel(axes):
    host = random((4, 30, 20, 3)).transpose(axes)
    array = to_device(host)
    with counting() as counts:
        frame = treepack.pack(array)
        back = treepack.unpack(frame, device="source")
    assert (counts["launches"], counts["transfers"]) == (0, 2)
    assert as_arrays(back).strides == as_arrays(treepack.unpack(frame)).strides == host.strides
    assert_on_device(back, host)
