"""Hooks and threads that change things mid-call may get an error, but never a crash."""

import contextlib
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.compare import assert_same
from support.memory import MB, linux_only
from treepack import PackError, UnpackError, pack, pack_into, register, unpack, view


class Trigger:
    """Runs `action` while it is being packed, and comes back as `None`."""

    def __init__(self, action):
        self.action = action


register(Trigger, encode=lambda trigger: trigger.action() and None, decode=lambda _: None)


def litter():
    """Reuse whatever was just freed, so that a stale pointer reads something else."""
    return [(f"litter {n:33}", [n], {"n": n}, np.full(50, -1), b"\xff" * 40) for n in range(300)]


def make_row(index):
    return {"text": f"text {index:35}", "list": [index + 0.5], "array": np.full(50, index)}


def packed_or_refused(tree):
    """What comes back, or None if `pack` noticed the change. What it writes must open."""
    try:
        frame = pack(tree)
    except PackError:
        return None
    return unpack(frame)


@pytest.mark.parametrize("position", [0, 50, 100])
@pytest.mark.parametrize(
    "change",
    [
        list.clear,
        list.reverse,
        lambda rows: rows.extend(map(make_row, range(1000))),
        lambda rows: [row.clear() for row in rows if isinstance(row, dict)],
        lambda rows: [row["list"].clear() for row in rows if isinstance(row, dict)],
    ],
    ids=["clear", "reverse", "extend", "clear rows", "clear inner lists"],
)
def test_a_hook_that_changes_the_tree(change, position):
    kept, rows = [], list(map(make_row, range(100)))
    rows.insert(position, Trigger(lambda: (change(rows), kept.append(litter()))))
    result = packed_or_refused(rows)
    assert kept
    for row in filter(None, result or []):
        expected = make_row(int(row["array"][0]))
        assert_same(row, expected if row["list"] else expected | {"list": []})


@pytest.mark.parametrize("size", [3, 1000])
def test_a_hook_that_changes_the_dict_around_it(size):
    kept, mapping = [], {f"before {index}": [index] for index in range(size)}
    mapping["trigger"] = Trigger(lambda: (mapping.clear(), kept.append(litter())))
    mapping |= {f"after {index}": [index] for index in range(size)}
    result = packed_or_refused(mapping) or {}
    assert kept
    assert all(value == [int(key.split()[1])] for key, value in result.items() if key != "trigger")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda array: array.resize(1, refcheck=False),
        lambda array: array.resize(4 * MB, refcheck=False),
        lambda array: setattr(array, "shape", (1000, -1)),
        lambda array: setattr(array, "dtype", np.uint8),
        lambda array: array.__setstate__(np.ones(2, "i8").__reduce__()[2]),
    ],
    ids=["shrink", "grow", "shape", "dtype", "setstate"],
)
def test_a_hook_that_changes_an_array_already_planned(change, first):
    kept, array = [], np.ones(MB, "i8")
    trigger = Trigger(lambda: (change(array), kept.append(np.full(MB, -1))))
    result = packed_or_refused(
        {"a": array, "b": [trigger]} if first else {"b": trigger, "a": array}
    )
    assert kept
    if result is not None:
        assert_same(result["a"], array if result["a"].shape != (MB,) else np.ones(MB, "i8"))


def test_a_hook_that_resizes_a_bytearray_already_planned():
    blob = bytearray(b"a" * MB)
    result = packed_or_refused([blob, Trigger(lambda: (blob.clear(), litter()))])
    assert result is None or result[0] in (b"", b"a" * MB)


def test_a_hook_that_resizes_the_destination():
    buffer = bytearray(100_000)
    with pytest.raises((PackError, ValueError)):
        pack_into([Trigger(buffer.clear), np.ones(1000)], buffer)


def test_hooks_can_use_the_codec():
    class Sealed(list):
        pass

    register(Sealed, encode=lambda x: pack(list(x)), decode=lambda frame: Sealed(unpack(frame)))
    array = np.arange(3)
    tree = [array, Sealed([array, Sealed(["a", {"k": 1}]), "a"]), {"k": array}]
    assert_same(unpack(pack(tree)), tree)


def test_a_destructor_can_use_the_codec():
    class Temporary(list):
        def __del__(self):
            seen.append(unpack(pack({"inner": [1, 2]})))

    class Outer:
        pass

    seen = []
    register(Temporary, encode=list, decode=list)
    register(Outer, encode=lambda _: Temporary("ab"), decode=list)
    assert unpack(pack([Outer(), Outer()])) == [["a", "b"]] * 2
    assert seen == [{"inner": [1, 2]}] * 2


def test_a_hook_that_packs_itself_without_end():
    trigger = Trigger(lambda: pack(trigger))
    with pytest.raises((PackError, RecursionError), match="recursion"):
        pack(trigger)


def test_a_hook_that_unpacks_itself_without_end():
    class Endless:
        pass

    register(Endless, encode=lambda _: 0, decode=lambda _: unpack(frame))
    frame = pack(Endless())
    with pytest.raises((UnpackError, RecursionError), match="recursion"):
        unpack(frame)


def test_a_decode_hook_that_overwrites_the_frame():
    class Scribbler:
        pass

    def scribble(_):
        buffer[48:] = np.random.default_rng(seed).bytes(len(buffer) - 48)

    register(Scribbler, encode=lambda _: 0, decode=scribble)
    frame, refused = pack({"a": [Scribbler()], "b": list(map(make_row, range(50)))}), 0
    for seed in range(200):  # noqa: B007
        buffer = bytearray(frame)
        try:
            unpack(buffer)
        except UnpackError:
            refused += 1
    assert refused


@contextlib.contextmanager
def meanwhile(step):
    """Call `step` over and over on another thread, switching threads as often as Python will."""
    done, interval = threading.Event(), sys.getswitchinterval()

    def repeat():
        while not done.is_set():
            step()

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
            sys.setswitchinterval(interval)
        running.result()


def test_another_thread_resizing_a_list():
    rows = []

    def resize():
        rows.clear()
        rows.extend(np.full(100_000, index) for index in range(8))

    with meanwhile(resize):
        for _ in range(50):
            result = packed_or_refused([Trigger(list), rows, np.zeros(MB)])
            for index, row in enumerate(result[1] if result else []):
                assert (row == index).all()


def test_another_thread_rewriting_the_buffer():
    frame = pack(
        [{"text": "é" * (index % 9), "row": np.arange(index % 7)} for index in range(2000)]
    )
    good = np.frombuffer(frame, np.uint8)
    bad = good.copy()
    bad[100::37] = 0xFF
    # NumPy copies a buffer of this size without the GIL, so it changes in the middle of a read.
    buffer = good.copy()
    with meanwhile(lambda: (np.copyto(buffer, bad), np.copyto(buffer, good))):
        for _ in range(300):
            with contextlib.suppress(UnpackError, KeyError, IndexError):
                view(buffer)[1999]["row"].sum()
            with contextlib.suppress(UnpackError):
                assert len(unpack(buffer)) == 2000
    assert pack(unpack(buffer)) == frame


def test_eight_threads_at_once():
    shared = np.arange(MB)
    lazy = view(pack(list(map(make_row, range(8))), compress="lz4"))

    def work(number):
        tree = {"shared": shared, "own": np.full(MB, number), "rows": [make_row(number)] * 50}
        for _ in range(5):
            assert_same(unpack(pack(tree, checksum=True)), tree)
            assert_same(lazy[number].unpack(), make_row(number))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def pack_a_large_array():
    array = np.arange(8 * MB)
    assert np.array_equal(unpack(pack(array), copy=True), array)


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_after_and_during_a_threaded_copy():
    pack_a_large_array()
    with meanwhile(pack_a_large_array):
        for _ in range(3):
            child = multiprocessing.get_context("fork").Process(target=pack_a_large_array)
            child.start()
            child.join(30)
            child.kill()
            assert child.exitcode == 0
