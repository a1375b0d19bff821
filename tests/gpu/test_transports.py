"""Every call that packs takes device trees, and every call that unpacks can return them."""

import io
import multiprocessing
import pickle

import cupy
import msgpack_numpy
import numpy as np
import pytest

import treepack
import treepack.msgpack
from gpu.device import (
    KB,
    assert_on_device,
    assert_same,
    cupy_only,
    delay,
    each_library,
    filled,
    hardware_only,
    overwrite,
    random,
    rows,
    side_stream,
    to_device,
)
from treepack import Ragged, UnpackError
from treepack.cuda import pack_async, pinned_buffer

pytestmark = each_library


def sample():
    return {"step": 3, "table": random((300, 300)), "zeros": np.zeros(50 * KB), "rows": rows(40)}


@pytest.fixture
def host():
    return sample()


@pytest.fixture
def tree(host):
    return to_device(host)


def by_pack_into(allocate):
    def pack(tree, **options):
        buffer = allocate(1000 * KB)
        return bytes(buffer[: treepack.pack_into(tree, buffer, **options)])

    return pack


def by_write(tree, **options):
    file = io.BytesIO()
    treepack.write(tree, file, **options)
    return file.getvalue()


WAYS = {
    "pack": treepack.pack,
    "pack_into": by_pack_into(bytearray),
    "pack_into pinned": by_pack_into(pinned_buffer),
    "pack_parts": lambda tree, **options: b"".join(treepack.pack_parts(tree, **options)),
    "pack_async": lambda tree, **options: pack_async(tree, **options).result(),
    "write": by_write,
}


@pytest.mark.parametrize("compress", [None, "lz4", "zstd"])
@pytest.mark.parametrize("checksum", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_one_frame_by_every_call(way, checksum, compress, host, tree):
    stream, options = side_stream(), {"checksum": checksum, "compress": compress}
    overwrite(tree["rows"], 5, stream)
    host["rows"] = filled(host["rows"], 5)
    frame = WAYS[way](tree, stream=stream, **options)
    assert frame == treepack.pack(tree, **options)
    assert_same(treepack.unpack(frame), host)
    assert_on_device(treepack.unpack(frame, device="source"), host)


def test_the_checksum_covers_device_bytes(tree):
    frame = bytearray(treepack.pack(tree, checksum=True))
    frame[len(frame) // 2] ^= 1
    with pytest.raises(UnpackError, match="checksum"):
        treepack.unpack(frame, device="cuda")


def test_a_buffer_that_is_too_small_is_left_alone(tree):
    buffer = pinned_buffer(100 * KB)
    buffer[:] = bytes(100 * KB)
    with pytest.raises(treepack.BufferTooSmallError):
        treepack.pack_into(tree, buffer)
    cupy.cuda.runtime.deviceSynchronize()
    assert buffer == bytes(100 * KB)


def test_files(host, tree, tmp_path, any_budget):
    stream, path = side_stream(), tmp_path / "tree"
    delay(stream)
    overwrite(tree, 2, stream)
    treepack.save(tree, path, stream=stream)
    host = filled(host, 2)
    assert_same(treepack.load(path), host)
    assert_on_device(treepack.load(path, device="cuda", stream=stream), host)
    assert_same(treepack.view(path)["table"], host["table"])
    with path.open("rb") as file:
        assert_on_device(treepack.read(file, device="source"), host)


@cupy_only
def test_msgpack_gives_what_the_host_tree_gives(host, tree):
    stream = side_stream()
    delay(stream)
    overwrite(tree["table"], 1, stream)
    host["table"] = filled(host["table"], 1)
    assert treepack.msgpack.dumps(tree, stream=stream) == msgpack_numpy.packb(host)


def test_packed(host, tree):
    received = pickle.loads(pickle.dumps(treepack.Packed(tree), protocol=5))
    assert_on_device(received.unpack(device="source"), host)


@cupy_only
def test_ragged():
    host = Ragged.from_arrays(rows(30))
    ragged = Ragged(to_device(host.values), host.offsets)
    assert_on_device(ragged.to_list(), host.to_list())
    assert_same(ragged.to("cpu"), host)
    assert_same(treepack.unpack(treepack.pack(ragged[5:9])), host[5:9])
    for frame, device in (treepack.pack(ragged), "source"), (treepack.pack(host), "cuda"):
        back = treepack.unpack(frame, device=device)
        assert_on_device(back.values, host.values)
        assert_same(back.offsets, host.offsets)


@hardware_only
@cupy_only
def test_ragged_computes_on_the_device():
    host = Ragged.from_arrays(rows(30))
    ragged = Ragged.from_arrays(to_device(host.to_list()))
    padded, moved = ragged.to_padded(-1), host.to("cuda")
    cupy.cuda.runtime.deviceSynchronize()
    assert_on_device(padded, host.to_padded(-1))
    assert_on_device(moved.values, host.values)


def produce(channel):
    stream, tree = side_stream(), to_device(sample())
    with channel.producer():
        for byte in range(3):
            delay(stream)
            overwrite(tree, byte, stream)
            channel.put(tree, stream=stream)


@cupy_only
def test_a_channel_from_another_process(host):
    channel = treepack.Channel()
    # CUDA does not survive a fork.
    child = multiprocessing.get_context("spawn").Process(target=produce, args=(channel,))
    child.start()
    try:
        assert_same(channel.get(timeout=60), filled(host, 0))
        first = channel.get(timeout=60, device="source")
        second = channel.get(timeout=60, device="cuda", stream=side_stream())
    finally:
        child.join(60)
    assert child.exitcode == 0
    assert_on_device([first, second], [filled(host, 1), filled(host, 2)])


def test_a_channel_block_is_reused_only_after_its_upload(host):
    channel, stream, received = treepack.Channel(), side_stream(), []
    for byte in range(4):
        channel.put(to_device(filled(host, byte)))
        delay(stream)
        received.append(channel.get(device="cuda", stream=stream))
    assert_on_device(received, [filled(host, byte) for byte in range(4)])
