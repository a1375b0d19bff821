import copy
import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import treepack
from support.compare import assert_same
from treepack import Packed


@pytest.fixture
def tree():
    return {"rows": [np.arange(n, dtype=np.int32) for n in (3, 0, 5000)], "name": ("a", 1)}


def split(packed):
    buffers = []
    return pickle.dumps(packed, 5, buffer_callback=buffers.append), buffers


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_protocol_twice_over(tree, protocol):
    data, buffers = split(Packed(tree))
    received = pickle.loads(data, buffers=[bytearray(buffers[0])])
    for packed in Packed(tree), received:
        assert_same(pickle.loads(pickle.dumps(packed, protocol)).unpack(), tree)


def test_protocol_5_sends_one_frame_out_of_band_and_copies_nothing(tree):
    packed = Packed(tree)
    data, buffers = split(packed)
    assert len(data) < 100
    assert [bytes(buffer) for buffer in buffers] == [treepack.pack(tree)]
    back = pickle.loads(data, buffers=buffers).unpack()
    assert np.shares_memory(back["rows"][2], packed.unpack()["rows"][2])


@pytest.mark.parametrize("shift", [0, 1, 3])
def test_received_buffers_may_be_writable_or_misaligned(tree, shift):
    data, [frame] = split(Packed(tree))
    buffer = memoryview(bytearray(shift) + bytes(frame))[shift:]
    back = pickle.loads(data, buffers=[buffer]).unpack()
    assert_same(back, tree)
    assert back["rows"][2].flags.aligned


def test_it_never_changes(tree):
    packed = Packed(tree)
    tree["rows"][0][:] = -1
    packed.unpack(copy=True)["rows"][0][:] = -2
    with pytest.raises(ValueError, match="read-only"):
        packed.unpack()["rows"][0][:] = -3
    assert copy.deepcopy(packed).unpack()["rows"][0].tolist() == [0, 1, 2]


def test_view(tree):
    assert_same(Packed(tree).view()["rows"][0], tree["rows"][0])


def test_pack_options_and_size(tree):
    packed = Packed(tree, compress="zstd", checksum=True)
    assert_same(packed.unpack(), tree)
    assert sys.getsizeof(packed) < tree["rows"][2].nbytes < sys.getsizeof(Packed(tree))


def test_a_bad_tree_is_refused_where_it_is_made():
    with pytest.raises(treepack.PackError, match=r"tree\[1\]"):
        Packed([1, object()])


def double(packed):
    return Packed([row * 2 for row in packed.unpack()["rows"]])


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_process_pool(tree, method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        result = pool.submit(double, Packed(tree)).result()
    assert_same(result.unpack(), [row * 2 for row in tree["rows"]])
