"""`Channel(pinned=True)`: the device copies straight to and from the shared blocks."""

import gc
import multiprocessing
import tempfile
from pathlib import Path

import numpy as np
import pytest

import treepack
from gpu import STANDIN
from gpu.device import (
    KB,
    MB,
    OUT_OF_MEMORY,
    assert_on_device,
    assert_same,
    before_host_copy,
    counting,
    cupy_only,
    each_library,
    filled,
    is_pinned,
    only_warning,
    overwrite,
    own,
    pinned_bytes,
    random,
    rows,
    standin_only,
    to_device,
)
from gpu.standin.controls import INTERRUPT
from treepack import Channel
from treepack.cuda import configure

pytestmark = each_library


@pytest.fixture
def channel():
    with Channel(pinned=True) as channel:
        yield channel


def through(channel, host):
    channel.put(to_device(host))
    assert_on_device(channel.get(device="cuda"), host)


@standin_only
def test_one_transfer_each_way_and_one_registration(channel, monkeypatch):
    before_host_copy(monkeypatch, lambda: pytest.fail("a host copy"))
    for turn in range(3):
        host = {"step": turn, "images": random(MB, seed=turn)}
        tree = to_device(host)
        with counting() as put:
            channel.put(tree)
        with counting() as get:
            back = channel.get(device="cuda")
        assert (put["transfers"], put["waits"], put["registrations"]) == (1, 1, turn == 0)
        assert (get["transfers"], get["waits"], get["registrations"]) == (1, 1, 0)
        assert_on_device(back, host)


@standin_only
def test_host_trees_register_nothing_until_they_go_up(channel, library):
    host = [random(MB), random(MB // 2, seed=1), rows(99, "f4")]
    with counting() as sent:
        channel.put(own(host))
        assert_same(channel.get(), host)
        channel.put(own(host))
    with counting() as received:
        back = channel.get(device="cuda")
    assert not any(name.startswith("cu") for name in sent)
    # CuPy's arrays share one allocation, and each large tensor has its own.
    transfers = {"cupy": 1, "torch": 3}[library]
    assert (received["transfers"], received["registrations"]) == (transfers, 1)
    assert_on_device(back, host)


@pytest.mark.parametrize("size", [10, 9 * KB, 40 * KB, 70 * KB, 3 * MB])
def test_trees_of_every_size(channel, size, any_budget):
    for seed in range(2):
        through(channel, [random(size, np.uint8, seed), rows(40), "text"])


def test_a_block_that_grows_is_registered_again(channel):
    for size in 600 * KB, 900 * KB, 700 * KB:
        through(channel, random(size, np.uint8))
    channel.put(np.zeros(900 * KB, np.uint8))
    received = channel.get()
    assert is_pinned(received[:1])
    assert is_pinned(received[-1:])


@pytest.mark.parametrize("by", ["this process", "another"])
def test_a_block_that_was_given_new_pages_is_not_copied_from_the_old(by):
    def renew_the_block():
        # Each needs the other's memory.
        for size in 4 * MB - 4 * KB, 2 * MB - 4 * KB:
            channel.put(np.full(size, 7, np.uint8))
            if size > 2 * MB:
                channel.get()

    host = random(2 * MB - 4 * KB, np.uint8)
    with Channel(pinned=True, max_bytes=5 * MB) as channel:
        through(channel, host)
        if by == "another":
            child = multiprocessing.get_context("fork").Process(target=renew_the_block)
            child.start()
            child.join(60)
            assert child.exitcode == 0
        else:
            renew_the_block()
        # Even a copy that the program makes itself would read the old pages.
        received = channel.get()
        assert not is_pinned(received)
        assert_on_device(to_device(received), filled(host, 7))
        del received
        through(channel, host)


@standin_only
def test_registrations_stay_within_the_budget_and_do_not_thrash(channel):
    gc.collect()
    before, host = pinned_bytes(), random(MB - 4 * KB, np.uint8)
    configure(pinned_bytes=4 * MB)
    for turn in range(3):
        with counting() as counts:
            for _ in range(6):
                channel.put(to_device(host))
            assert pinned_bytes() - before <= 4 * MB
            assert_on_device([channel.get(device="cuda") for _ in range(6)], [host] * 6)
        assert counts["registrations"] == (4 if turn == 0 else 0)
    configure(pinned_bytes=0)
    assert pinned_bytes() == before


@standin_only
@pytest.mark.parametrize("closed", [False, True])
def test_blocks_are_unregistered_with_the_handle(closed):
    gc.collect()
    before, channel = pinned_bytes(), Channel(pinned=True)
    through(channel, random(MB))
    assert pinned_bytes() > before
    if closed:
        channel.close()
    else:
        del channel
    assert pinned_bytes() == before


@standin_only
def test_if_registering_fails_it_warns_once_and_stages(channel, fresh_warnings):
    host = random(MB)
    treepack.unpack(treepack.pack(to_device(host)), device="cuda")
    with STANDIN.failing("cuMemHostRegister", OUT_OF_MEMORY):
        assert "cannot pin a channel's memory" in only_warning(lambda: through(channel, host))


@standin_only
def test_an_ordinary_channel_registers_none_of_its_blocks():
    with Channel() as channel:
        through(channel, random(MB))
        channel.put(random(MB))
        assert not is_pinned(channel.get())


@cupy_only
def test_the_first_process_decides_for_a_path(request):
    # Linux does not pin the pages of a file on a disk.
    tmp_path = Path(tempfile.mkdtemp(dir="/dev/shm"))
    request.addfinalizer(tmp_path.rmdir)
    with Channel(path=tmp_path / "pinned", pinned=True), Channel(path=tmp_path / "pinned") as later:
        through(later, random(MB))
        later.put(random(MB))
        assert is_pinned(later.get())
    with Channel(path=tmp_path / "plain"), pytest.raises(ValueError, match="without pinned=True"):
        Channel(path=tmp_path / "plain", pinned=True)


def produce(channel):
    tree = to_device(random(MB))
    with channel.producer():
        for byte in range(6):
            overwrite(tree, byte, None)
            channel.put(tree)
    if STANDIN:
        assert 1 <= STANDIN.counts["registrations"] <= 3


@cupy_only
def test_between_processes():
    with Channel(pinned=True, producers=1, capacity=MB) as channel:
        child = multiprocessing.get_context("spawn").Process(target=produce, args=(channel,))
        child.start()
        received = list(channel.iter(device="cuda"))
    child.join(60)
    assert child.exitcode == 0
    assert_on_device(received, [filled(random(MB), byte) for byte in range(6)])


@standin_only
@pytest.mark.parametrize("pinned", [False, True], ids=["staging block", "shared block"])
@pytest.mark.parametrize("registers", [False, True])
def test_a_ctrl_c_around_registering_leaves_nothing_pinned(pinned, registers):
    gc.collect()
    host, before = random(MB), pinned_bytes()
    with Channel(pinned=pinned) as channel:
        with (
            STANDIN.failing("cuMemHostRegister", INTERRUPT, times=1),
            STANDIN.failing("cuMemHostRegister", OUT_OF_MEMORY, times=int(not registers)),
            pytest.raises(KeyboardInterrupt),
        ):
            channel.put(to_device(host))
        gc.collect()
        assert pinned_bytes() == before
        through(channel, host)
