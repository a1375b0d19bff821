"""`import treepack` loads little, and the rest works however it is first reached."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import treepack
from support.memory import linux_only


def run(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    child = subprocess.run(command, capture_output=True, text=True)
    assert (child.returncode, child.stderr) == (0, ""), child.stderr
    return child.stdout


def modules_loaded_by(code):
    """Those that NumPy has not loaded already."""
    script = f"import sys, numpy as np; before = {{*sys.modules}}\n{code}\n"
    return set(run(script + "print(*sys.modules.keys() - before)").split())


def test_the_import_and_a_round_trip_of_arrays_load_only_the_core():
    loaded = modules_loaded_by(
        "import treepack\n"
        "tree = {'id': 7, 'rows': [np.arange(n) for n in range(99)], 'x': (1.5, None, 'a')}\n"
        "treepack.unpack(treepack.pack(tree)); treepack.unpack(treepack.pack(np.ones((2, 2))))"
    )
    own = {name for name in loaded if name.startswith("treepack.")}
    assert {name.split(".")[1] for name in own} == {"_native", "_io", "_options", "errors"}
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"treepack"}
    assert not loaded & {"asyncio", "multiprocessing", "concurrent", "dataclasses", "logging"}


def test_views_load_no_masked_arrays_and_no_channels():
    loaded = modules_loaded_by(
        "from treepack import codec; codec.view(codec.pack([np.ones(3)]))[0]"
    )
    assert not loaded & {"numpy.ma", "asyncio", "multiprocessing", "treepack.channel"}


def test_dir_and_a_star_import_have_every_name():
    run(
        "import treepack; assert {*treepack.__all__} <= {*dir(treepack)}\n"
        "from treepack import *; assert {*treepack.__all__} <= {*dir()}"
    )
    with pytest.raises(AttributeError, match="module 'treepack' has no attribute 'upack'"):
        treepack.upack  # noqa: B018


@linux_only
def test_subscription_is_the_class_that_subscribe_returns():
    with treepack.Broadcast() as topic, topic.subscribe() as reader:
        assert type(reader) is treepack.Subscription


@pytest.mark.parametrize("loads", ["pickle.loads", "treepack.unpack"])
def test_a_ragged_arrives_before_its_class_is_named(loads):
    ragged = treepack.Ragged(np.arange(3), [0, 1, 3])
    data = pickle.dumps(ragged) if loads == "pickle.loads" else treepack.pack(ragged)
    script = f"import pickle, treepack; ragged = {loads}({data!r})\n"
    assert run(script + "print(type(ragged) is treepack.Ragged, ragged[1])") == "True [1 2]\n"


def test_threads_reach_every_name_at_once():
    script = """
import random, sys, threading, treepack
sys.setswitchinterval(1e-6)
names = random.Random(sys.argv[1]).sample(treepack.__all__, len(treepack.__all__))
barrier = threading.Barrier(len(names))
def reach(name):
    barrier.wait()
    getattr(treepack, name)
threads = [threading.Thread(target=reach, args=[name]) for name in names]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
"""
    for seed in range(3):
        run(script, seed)


def test_a_first_use_in_an_exit_handler():
    script = """
import atexit, datetime, treepack
day = datetime.date(2026, 1, 2)
atexit.register(lambda: print(treepack.Packed([day]).view()[0]))
"""
    assert run(script) == "2026-01-02\n"


def test_a_first_save_and_write_while_the_interpreter_shuts_down(tmp_path):
    script = """
import sys, numpy as np, treepack
class Run:
    def __init__(self, checkpoint, log):
        self.checkpoint, self.log = checkpoint, open(log, "wb")
    def __del__(self):
        assert sys.meta_path is None, "imports should have stopped working"
        treepack.save({"weights": np.arange(3)}, self.checkpoint)
        treepack.write({"step": 7}, self.log)
        self.log.close()
run = Run(*sys.argv[1:])
"""
    run(script, tmp_path / "checkpoint", tmp_path / "log")
    assert treepack.load(tmp_path / "checkpoint")["weights"].tolist() == [0, 1, 2]
    assert treepack.load(tmp_path / "log") == {"step": 7}
