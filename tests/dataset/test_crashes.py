"""Writers that die before each of their calls to the file system, one after another."""

import errno
import itertools
import os
import re
import sys
from pathlib import Path

import pytest

from dataset.samples import assert_holds, write
from support.memory import linux_only
from support.programs import run_function
from treepack import Dataset, _native
from treepack.dataset import _attempt

pytestmark = linux_only


def refuse(*arguments, **options):
    raise OSError(errno.ENOTSUP, "no O_TMPFILE")


def crash_in_turn(root, has_nameless_files, is_large):
    if not has_nameless_files:
        _native.nameless_file = refuse
    if is_large:
        _attempt._SMALL_FOLDER = 1
    # Nothing here depends on the disk, and waiting for it would take most of the time.
    os.fsync = lambda descriptor: None
    numbers, watched, states = itertools.count(), [], {}

    def note_state(event, arguments):
        """What is in the folder before a call is what a kill at that moment would leave."""
        if watched and event in ("open", "os.link", "os.rename", "os.remove"):
            folder = watched.pop()
            files = {path.name: path.read_bytes() for path in folder.iterdir()}
            states[str(sorted((name, len(data)) for name, data in files.items()))] = files
            watched.append(folder)

    def restore(files):
        folder = Path(root, str(next(numbers)))
        folder.mkdir()
        for name, data in files.items():
            (folder / name).write_bytes(data)
        return folder

    def crashes_after(files):
        """Runs a writer to its end from `files`, and returns each state that it went through."""
        states.clear()
        watched.append(folder := restore(files))
        write(folder, range(3), "part", shard_bytes=150, overwrite=True)
        watched.clear()
        left = sorted(re.sub("[0-9a-f]{12}", "ID", path.name) for path in folder.iterdir())
        assert left == ["part.ID.00000.tpk", "part.ID.00001.tpk", "part.done"], (left, [*files])
        assert_holds(Dataset(folder), range(3))
        return list(states.values())

    sys.addaudithook(note_state)
    once = crashes_after({})
    # The last state is a finished part, so these replace one.
    once += crashes_after(once[-1])
    twice = [state for files in once for state in crashes_after(files)]
    for files in twice:
        crashes_after(files)
    assert any(name.endswith(".tmp") for files in twice for name in files)


@pytest.mark.parametrize("has_nameless_files, is_large", [(True, False), (False, True)])
def test_a_retry_leaves_nothing_of_two_killed_writers(tmp_path, has_nameless_files, is_large):
    run_function(crash_in_turn, str(tmp_path), has_nameless_files, is_large)
