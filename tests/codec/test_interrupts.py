"""Ctrl-C, an exit and a lack of memory always come through, at once and as themselves."""

import dataclasses
import functools
import gc
import os
import random
import signal
import subprocess
import sys
import tempfile
import time

import ml_dtypes
import numpy as np
import psutil
import pytest

import treepack
from format.craft import Craft
from support.large_trees import LARGE_TREES
from support.memory import linux_only
from support.programs import run_function
from treepack import PackError, TreepackError, UnpackError, pack, unpack, view

pytestmark = linux_only
urgent = pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, MemoryError])
STRUCTURED = np.zeros(2, [("a", "M8[s]"), ("b", ">i4"), (("title", "c"), "U2")])


@treepack.register
@dataclasses.dataclass(frozen=True)
class Key:
    number: int


def short_calls(folder):
    damaged = pack({(1, 2): {"key": ["BROKEN"]}}).replace(b"BROKEN", b"\xff" * 6)
    keyed, path = {Key(1): 1, (1, 2): 2, 2**70: 3}, f"{folder}/tree.tpk"
    return {
        "device": functools.partial(unpack, pack([1]), device="cpu"),
        "structured pack": functools.partial(pack, STRUCTURED),
        "structured unpack": functools.partial(unpack, pack(STRUCTURED)),
        "ml_dtypes": functools.partial(unpack, pack(np.ones(1, ml_dtypes.bfloat16))),
        "keys pack": functools.partial(pack, keyed),
        "keys unpack": functools.partial(unpack, pack(keyed)),
        "column": functools.partial(view(pack([keyed] * 2)).column, Key(1)),
        "refusal": functools.partial(pack, {(1, 2): {"key": [object()]}}),
        "damage": functools.partial(unpack, damaged),
        "read-only": functools.partial(treepack.pack_into, 1, b"frozen"),
        "save": functools.partial(treepack.save, [1], path),
        "load": functools.partial(treepack.load, path),
        "share": functools.partial(treepack.share, [1]),
    }


def interrupt_short_calls():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    delays, process = random.Random(0), psutil.Process()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for name, call in short_calls(folder).items():
            descriptors, expected = process.num_fds(), outcome(call)
            for _ in range(300):
                try:
                    repeat_until_the_alarm(call, expected, delays.uniform(2e-5, 4e-4))
                except KeyboardInterrupt:
                    continue
                raise AssertionError(f"an interrupt was lost in {name}")
            assert process.num_fds() == descriptors, name
            assert set(os.listdir(folder)) <= {"tree.tpk"}, name


def repeat_until_the_alarm(call, expected, delay):
    """Not inside the `try`: from Python 3.13 on, a loop's jump back lies outside its range."""
    signal.setitimer(signal.ITIMER_REAL, delay)
    while signal.getitimer(signal.ITIMER_REAL)[0]:
        assert outcome(call) == expected
    time.sleep(1)


def outcome(call):
    try:
        call()
    except TreepackError as error:
        return str(error)


def test_no_interrupt_is_lost_or_leaks():
    run_function(interrupt_short_calls)


def test_real_sigints_from_another_process():
    script = """
import signal, treepack
# A shell starts its background jobs with the signal ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
frame = treepack.pack([1])
while True:
    try:
        print("ready", flush=True)
        while True:
            treepack.unpack(frame, device="cpu")
    except KeyboardInterrupt:
        pass
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as child:
        try:
            for _ in range(60):
                assert child.stdout.readline() == b"ready\n"
                time.sleep(0.002)
                child.send_signal(signal.SIGINT)
        finally:
            child.kill()


@urgent
def test_what_user_code_raises_is_not_dropped(error):
    @treepack.register
    @dataclasses.dataclass(frozen=True)
    class Touchy:
        def __hash__(self):
            if armed:
                raise armed.pop()
            return 0

        def __repr__(self):
            raise error

    armed = []
    tree = {Touchy(): 1}
    frame, rows = pack(tree), view(pack([tree, tree]))
    for call in (lambda: pack(tree), lambda: unpack(frame), lambda: rows.column("a")):
        armed.append(error)
        with pytest.raises(error):
            call()
    with pytest.raises(error):
        unpack(frame, device=Touchy())
    with pytest.raises(error):
        pack({Touchy(): object()})


@urgent
def test_nor_is_what_an_import_or_an_export_raises(error, monkeypatch):
    class Failing:
        dtype = np.dtype("f4")

        def __getattr__(self, name):
            raise error

        def __dlpack__(self):
            raise error

        __dlpack_device__ = __dlpack__

        def __array__(self, *arguments, **options):
            return np.ones(1, "f4")

    with pytest.raises(error):
        pack(Failing())
    frame = pack(np.ones(1, ml_dtypes.bfloat16))
    monkeypatch.setitem(sys.modules, "ml_dtypes", Failing())
    with pytest.raises(error):
        unpack(frame)


class StopError(Exception):
    pass


def stop_midway(name):
    """The handler raises on its second run: after the call, it would have only one."""
    beats = []

    def handler(*_):
        beats.append(gc.isenabled())
        if len(beats) == 2:
            raise StopError

    signal.signal(signal.SIGALRM, handler)
    for direction in "pack", "unpack":
        # Doubled until the call is long enough on this machine.
        for size in (2_000_000 << shift for shift in range(5)):
            tree = LARGE_TREES[name](size)
            call = (
                functools.partial(unpack, pack(tree), copy=True)
                if direction == "unpack"
                else functools.partial(pack, tree)
            )
            beats.clear()
            signal.setitimer(signal.ITIMER_REAL, 0.001, 0.005)
            try:
                result = call()
                signal.setitimer(signal.ITIMER_REAL, 0)
                del result
            except StopError:
                signal.setitimer(signal.ITIMER_REAL, 0)
                break
        else:
            raise AssertionError(f"{direction} ran no handler")
        assert all(beats) and gc.isenabled()


@pytest.mark.parametrize("name", ["records", "mixed", "one wide string"])
def test_a_long_call_runs_handlers_and_passes_on_what_they_raise(name):
    run_function(stop_midway, name)


def change_the_tree_midway():
    rows = [[index, str(index)] for index in range(600_000)]
    records, table = [{"a": row} for row in rows], dict(enumerate(rows))

    def handler(*_):
        row = rows[choices.randrange(len(rows))]
        row.append(None) if choices.random() < 0.5 else row.clear()
        records[choices.randrange(len(rows))]["b"] = table.pop(choices.randrange(len(rows)), None)

    choices = random.Random(0)
    signal.signal(signal.SIGALRM, handler)
    for tree in [rows, records, table] * 2:
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        try:
            frame = pack(tree)
        except PackError as error:
            assert "changed size" in str(error)
            continue
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        back = unpack(frame, max_size=2**40)
        if tree is rows:
            assert all(row[:1] in ([], [None], [index]) for index, row in enumerate(back))


def test_a_handler_that_changes_the_tree_gets_a_frame_or_an_error():
    run_function(change_the_tree_midway)


def test_an_ordinary_error_in_a_key_is_still_the_frames_fault():
    craft = Craft()
    key = craft.list(craft.ints(1), 1)
    with pytest.raises(UnpackError, match="not hashable"):
        unpack(craft.frame(craft.column("record", 1, 1, key, craft.ints(1))))
