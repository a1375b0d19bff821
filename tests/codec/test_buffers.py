"""Where frames are written, and how unpacked arrays relate to the buffer that they came from."""

import array
import ctypes
import gc
import mmap
import weakref

import numpy as np
import pytest

from support.compare import assert_same
from support.memory import MB, linux_only, peak_growth
from support.roundtrip import address, is_view_of, placed
from treepack import BufferTooSmallError, Ragged, pack, pack_into, pack_parts, unpack

OPTIONS = [{}, {"checksum": True}, {"compress": "lz4"}, {"compress": "zstd", "checksum": True}]


@pytest.fixture
def tree():
    return {
        "bytes": np.arange(3, dtype="u1"),
        "complex": np.ones(3, "c16"),
        "rows": [np.arange(length, dtype="f4") for length in (1, 2, 3)],
        "large": np.arange(100_000),
        "long": np.ones(2, "g"),
        "strided": np.arange(100_000)[::2],
        "ragged": Ragged(np.arange(3, dtype="i2"), [0, 1, 3]),
        "text": "abc",
    }


def arrays_of(tree):
    named = [value for value in tree.values() if isinstance(value, np.ndarray)]
    return [*named, *tree["rows"], tree["ragged"].values]


def mapped(frame):
    buffer = mmap.mmap(-1, len(frame))
    buffer[:] = frame
    return buffer


BUFFERS = {
    "bytes": (bytes, False),
    "bytearray": (bytearray, True),
    "memoryview": (memoryview, False),
    "read-only view": (lambda frame: memoryview(bytearray(frame)).toreadonly(), False),
    "matrix": (lambda frame: np.frombuffer(frame, "f8").reshape(-1, 8).copy(), True),
    "mmap": (mapped, True),
    "array": (lambda frame: array.array("I", frame), True),
    "ctypes": (lambda frame: (ctypes.c_char * len(frame)).from_buffer_copy(frame), True),
}


@pytest.mark.parametrize("kind", BUFFERS)
def test_arrays_are_aligned_views_as_writable_as_the_buffer(tree, kind):
    make, writable = BUFFERS[kind]
    buffer = make(pack(tree))
    result = unpack(buffer)
    assert_same(result, tree)
    for leaf in arrays_of(result):
        assert is_view_of(leaf, buffer)
        assert leaf.flags.aligned
        assert leaf.flags.writeable == writable


@pytest.mark.parametrize("kind", ["bytes", "read-only view"])
def test_a_view_of_a_read_only_buffer_cannot_be_made_writable(kind):
    result = unpack(BUFFERS[kind][0](pack(np.arange(3))))
    with pytest.raises(ValueError, match="WRITEABLE"):
        result.flags.writeable = True


def test_a_write_reaches_the_buffer():
    buffer = bytearray(pack([np.zeros(2), np.zeros(3)]))
    unpack(buffer)[1][:] = 7
    assert [row.tolist() for row in unpack(buffer)] == [[0, 0], [7, 7, 7]]


def test_arrays_keep_the_buffer_alive_and_no_longer():
    buffer = np.frombuffer(pack({"a": np.arange(5)}), np.uint8).copy()
    alive = weakref.ref(buffer)
    part = unpack(buffer)["a"][2:]
    del buffer
    gc.collect()
    assert alive() is not None
    assert part.tolist() == [2, 3, 4]
    del part
    assert alive() is None


def test_a_buffer_cannot_be_resized_or_closed_under_its_arrays():
    frame = pack(np.arange(5))
    for buffer, free in (bytearray(frame), bytearray.clear), (mapped(frame), mmap.mmap.close):
        result = unpack(buffer)
        with pytest.raises(BufferError):
            free(buffer)
        del result
        free(buffer)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_copies_are_owned_and_writable(tree, options):
    buffer = bytearray(pack(tree, **options))
    result = unpack(buffer, copy=True)
    buffer[:] = bytes(len(buffer))
    buffer.clear()
    assert_same(result, tree)
    assert all(leaf.flags.owndata and leaf.flags.writeable for leaf in arrays_of(result))


@pytest.mark.parametrize("offset", [1, 2, 4, 8, 16])
def test_only_the_misaligned_arrays_are_copied(tree, offset):
    buffer = placed(pack(tree), offset)
    result = unpack(buffer)
    assert_same(result, tree)
    for leaf in arrays_of(result):
        assert leaf.flags.aligned
        assert is_view_of(leaf, buffer) == (offset % leaf.dtype.alignment == 0)


def test_large_buffers_start_on_64_bytes():
    frame = pack(
        {"a": np.zeros(5, "u1"), "b": np.zeros(4096, "u1"), "c": np.ones((65, 65), "u1").T}
    )
    result = unpack(frame)
    assert [(address(result[key]) - address(frame)) % 64 for key in "bc"] == [0, 0]


def test_frames_can_follow_each_other(tree):
    first, second = pack(tree), pack("second")
    joined = first + second + b"anything"
    assert len(first) % 64 == 0
    assert_same(unpack(joined), tree)
    assert unpack(memoryview(joined)[len(first) :]) == "second"


@pytest.mark.parametrize("buffer", ["text", None, 5, [1]])
def test_unpack_takes_only_buffers(buffer):
    with pytest.raises(TypeError):
        unpack(buffer)


def test_a_buffer_with_gaps_is_refused():
    spread = np.repeat(np.frombuffer(pack(1), np.uint8), 2)
    for call in unpack, lambda buffer: pack_into(1, buffer):
        with pytest.raises((BufferError, TypeError, ValueError), match="contiguous"):
            call(spread[::2])


def test_an_array_of_objects_is_not_a_destination():
    pointers = np.full(100, None)
    with pytest.raises((BufferError, TypeError, ValueError)):
        pack_into(1, pointers)
    assert pointers.tolist() == [None] * 100


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("offset", [0, 1])
def test_pack_into_writes_the_frame_and_nothing_else(tree, options, offset):
    frame = pack(tree, **options)
    buffer = placed(b"\xff" * (len(frame) + 100), offset)
    assert pack_into(tree, buffer, **options) == len(frame)
    assert buffer == frame + b"\xff" * 100


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_small_buffer_is_left_alone_and_told_the_size(tree, options):
    needed = len(pack(tree, **options))
    for size in 0, needed - 1:
        buffer = bytearray(size)
        with pytest.raises(BufferTooSmallError, match=str(needed)) as caught:
            pack_into(tree, buffer, **options)
        assert caught.value.needed == needed
        assert not any(buffer)
    assert pack_into(tree, bytearray(needed), **options) == needed


def test_pack_into_refuses_a_read_only_buffer():
    buffer = bytes(1000)
    with pytest.raises((BufferError, TypeError), match="writable|read-only"):
        pack_into(1, buffer)
    assert not any(buffer)


@pytest.mark.parametrize(
    "source",
    [lambda a: a, lambda a: a[:10], lambda a: a[::-3], np.ma.array, lambda a: a.data[::2]],
    ids=["whole", "start", "reversed", "masked", "strided memoryview"],
)
def test_a_destination_that_overlaps_a_source_is_refused(source):
    buffer = bytearray(pack(np.arange(1000)) + bytes(10_000))
    before = bytes(buffer)
    with pytest.raises((TypeError, ValueError), match="overlap"):
        pack_into({"moved": "x" * 100, "array": source(unpack(buffer))}, buffer)
    assert buffer == before


def test_a_source_next_to_the_destination():
    block = np.ones(2048, np.uint8)
    pack_into(block[:100], block[100:])
    assert_same(unpack(block[100:]), np.ones(100, np.uint8))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_parts_join_into_the_frame(tree, options):
    for value in tree, None, [np.ones(MB, "u1"), np.ones((500, 501)).T, np.ones(50_000, "i1,g")]:
        parts = pack_parts(value, **options)
        assert all(type(part) is memoryview and len(part) == part.nbytes for part in parts)
        assert b"".join(parts) == pack(value, **options)


def test_parts_borrow_large_arrays_and_keep_them_alive():
    large = np.arange(MB)
    expected, alive = pack([large, "a"]), weakref.ref(large)
    parts = pack_parts([large, "a"])
    borrowed = [part for part in parts if is_view_of(large, part)]
    assert [part.nbytes for part in borrowed] == [large.nbytes]
    assert borrowed[0].readonly
    del large, borrowed
    assert alive() is not None
    assert b"".join(parts) == expected


def test_small_arrays_do_not_each_make_a_part():
    assert len(pack_parts([np.zeros(5) for _ in range(5000)])) < 10


@linux_only
def test_a_large_tree_is_copied_once_to_pack_and_never_to_unpack():
    tree = {f"layer{index}": np.ones(2 * MB, "f4") for index in range(12)}
    frame = pack(tree)
    assert peak_growth(lambda: pack(tree)) < 1.05 * len(frame)
    assert peak_growth(lambda: pack_parts(tree)) < 3 * MB
    assert peak_growth(lambda: unpack(frame)) < MB


@pytest.mark.parametrize("align", [False, True])
def test_copies_of_structured_arrays_own_their_memory(align):
    array = np.arange(6).astype(np.dtype("i1,f8", align=align)).reshape(2, 3).T
    result = unpack(pack(array), copy=True)
    assert_same(result, array)
    assert result.flags.owndata and result.flags.aligned and result.flags.f_contiguous
