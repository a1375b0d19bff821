"""An interrupt that is caught inside `with Writer` loses no sample."""

import itertools
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np

from support.memory import not_on_windows
from support.programs import run_function
from treepack import Dataset, Writer


def row(index):
    """Every fifth is a group by itself."""
    return {"id": index, "x": np.full(900 if index % 5 == 4 else 50, index)}


def stored_ids(folder):
    data = Dataset(folder)
    data.verify()
    assert all((it["x"] == it["id"]).all() for it in data)
    assert len(list(folder.iterdir())) == len(data.shards) + 1
    return [it["id"] for it in data]


def interrupting(count):
    """A trace function that raises at the line after `count` others of treepack's."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith("treepack"):
            return None
        if event == "line" and next(lines) == count:
            raise KeyboardInterrupt
        return trace

    return trace


def interrupt_at_every_line(root):
    os.fsync = lambda _: None
    for count in itertools.count():
        with Writer(folder := Path(root, str(count)), shard_bytes=2000) as writer:
            appended = 0
            try:
                sys.settrace(interrupting(count))
                for appended in range(6):
                    writer.append(row(appended))
                appended = 6
                writer.close()
                break
            except KeyboardInterrupt:
                if appended < 6:
                    writer.append(row(99))
            finally:
                sys.settrace(None)
        if appended < 6:
            # The sample that was being appended is stored once, or not at all.
            assert stored_ids(folder) in ([*range(n), 99] for n in (appended, appended + 1))
        else:
            assert stored_ids(folder) == list(range(6))
    assert count > 200


def test_at_every_line(tmp_path):
    run_function(interrupt_at_every_line, str(tmp_path))


class PreemptedError(Exception):
    pass


def interrupt_at_random(root):
    def interrupt(*_):
        raise PreemptedError if number % 2 else KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    choose = random.Random(0)
    for number in range(40):
        appended = 0
        with Writer(folder := Path(root, str(number)), shard_bytes=100_000) as writer:
            try:
                signal.setitimer(signal.ITIMER_REAL, choose.uniform(0.001, 0.01))
                for appended in range(100_000):
                    writer.append(row(appended))
            except (KeyboardInterrupt, PreemptedError):
                pass
            else:
                raise AssertionError("the interrupt was lost")
        assert stored_ids(folder) in (list(range(appended)), list(range(appended + 1)))


@not_on_windows
def test_by_a_signal(tmp_path):
    run_function(interrupt_at_random, str(tmp_path))
