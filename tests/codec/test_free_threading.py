"""Trees that other threads change during `pack`. Without the GIL, that is at any instruction."""

import contextlib
import dataclasses
import random
import sys
import threading
import time

import pytest

import treepack
from support.memory import FREE_THREADED
from treepack import PackError, pack, unpack


@pytest.mark.skipif(not FREE_THREADED, reason="there is a GIL")
def test_importing_leaves_the_gil_off():
    assert not sys._is_gil_enabled()


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


@dataclasses.dataclass
class Plain:
    value: object


def fresh(rng):
    """Nothing else holds it, so replacing it frees it."""
    return rng.choice(
        [rng.random, lambda: str(rng.random()), lambda: [10**20 + rng.randrange(9)]]
    )()


def change(container, rng):
    count = rng.randrange(300)
    match container:
        case list():
            make = rng.choice([rng.random, lambda: 2**40 + count, lambda: fresh(rng)])
            container[rng.randrange(9) :] = [make() for _ in range(count)]
        case dict():
            container.pop(key := f"key {count % 12}", None)
            if count % 4:
                container[key] = fresh(rng)
        case set():
            container ^= {count + 0.5}
        case bytearray():
            with contextlib.suppress(BufferError):
                container[:] = bytes(count * 100)
        case _:
            container.value = fresh(rng)


@pytest.mark.parametrize("copies", [1, 20])
@pytest.mark.parametrize("make", [list, dict, set, bytearray, Slotted, Plain])
def test_a_changing_tree_gives_a_frame_or_an_error(make, copies):
    tree = [make(0) if dataclasses.is_dataclass(make) else make() for _ in range(copies)]
    done, rng, frames = threading.Event(), random.Random(0), 0

    def keep_changing():
        while not done.is_set():
            change(rng.choice(tree), rng)

    changer, deadline = threading.Thread(target=keep_changing), time.monotonic() + 0.3
    changer.start()
    try:
        while time.monotonic() < deadline or not frames:
            with contextlib.suppress(PackError):
                assert list(map(type, unpack(pack(tree), trusted=True))) == [make] * copies
                frames += 1
    finally:
        done.set()
        changer.join()


def test_a_register_in_one_thread_holds_in_the_others():
    @dataclasses.dataclass
    class Late:
        pass

    treepack.register(Late)
    assert unpack(pack(Late())) == Late()
    hooks = {"encode": lambda _: 1, "decode": lambda _: "hooked"}
    (other := threading.Thread(target=treepack.register, args=[Late], kwargs=hooks)).start()
    other.join()
    assert unpack(pack(Late())) == "hooked"
