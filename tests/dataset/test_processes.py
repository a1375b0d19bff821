"""Kills, forks, threads and limits. TREEPACK_LONG=1 runs the first two at full size."""

import collections
import itertools
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from dataset.samples import assert_holds, sample, write
from support.memory import MB, linux_only, peak_growth
from support.programs import run_function
from treepack import Dataset, UnpackError, Writer
from treepack.dataset import _reader

pytestmark = linux_only
IS_LONG = bool(os.environ.get("TREEPACK_LONG"))


def kill_writers(root, kills):
    choose, outcomes, count = random.Random(0), collections.Counter(), 400

    def attempt(folder, first, seconds):
        if (child := os.fork()) == 0:
            write(folder, range(first, first + count), "part", shard_bytes=8000, overwrite=True)
            os._exit(0)
        if seconds is not None:
            time.sleep(seconds)
            os.kill(child, signal.SIGKILL)
        return os.waitpid(child, 0)[1] != 0

    for round in itertools.count():
        # Each folder has a first attempt that is killed, a retry, and a replacement that is killed.
        folder, start = Path(root, str(round)), time.monotonic()
        attempt(folder / "timed", 0, None)
        whole, old = time.monotonic() - start, None
        for first in 0, 1000, 2000, 3000:
            if not attempt(folder, first, choose.uniform(0, whole)):
                old = first
                continue
            outcomes[judge(folder, old, first, count)] += 1
            if outcomes.total() == kills:
                print(dict(outcomes))
                return
            if first % 2000 == 0:
                old = first + 500
                write(folder, range(old, old + count), "part", overwrite=True)
                assert_holds(Dataset(folder), range(old, old + count))
                assert len(list(folder.glob("*part*"))) == 2, os.listdir(folder)
            elif not list(folder.glob("*.writing")):
                old = Dataset(folder)[0]["id"]
            else:
                old = Dataset(folder, partial=True)[0]["id"]


def judge(folder, old, new, count):
    try:
        data, outcome = Dataset(folder), "whole"
    except UnpackError as error:
        if "holds no dataset" in str(error):
            assert old is None
            return "not begun"
        assert any(marker.name in str(error) for marker in folder.glob("*.writing"))
        data, outcome = Dataset(folder, partial=True), "unfinished"
    data.verify()
    first = data[0]["id"] if len(data) else new
    assert first in (old, new)
    is_whole = outcome == "whole" or old is not None
    assert_holds(data, range(first, first + (count if is_whole else len(data))))
    return outcome


@pytest.mark.timeout(900)
def test_writers_killed_at_random_moments(tmp_path):
    outcomes = run_function(kill_writers, str(tmp_path), 1000 if IS_LONG else 30)
    print(outcomes)
    assert "unfinished" in outcomes


def read_many_shards(folder, count):
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    _reader._MAX_OPEN_SHARDS = _reader._MAX_OPEN_SHARDS if IS_LONG else 20
    with Writer(folder, shard_bytes=1) as writer:
        # Large enough to be mapped.
        writer.extend({"id": it, "x": np.zeros(140_000, "u1")} for it in range(count))
    data, order = Dataset(folder), np.random.default_rng(0).permutation(count)
    assert len(data.shards) == count
    kept = [data[it] for it in order[:3000]]
    assert [it["id"] for it in kept] == order[:3000].tolist()
    assert data.take(order, ["id"])["id"].tolist() == order.tolist()
    assert [it["id"] for it in data] == data.column("id").tolist() == list(range(count))
    assert Path("/proc/self/maps").read_text().count(folder) == _reader._MAX_OPEN_SHARDS
    assert len(os.listdir("/proc/self/fd")) < 10


@pytest.mark.timeout(900)
def test_more_shards_than_descriptors(tmp_path):
    run_function(read_many_shards, str(tmp_path), 10_000 if IS_LONG else 300)
    for path in tmp_path.iterdir():
        path.unlink()


def fill_the_disk(folder):
    import resource

    # To the writer, a limit on a file's size is a disk that fills in the middle of a write.
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    writer = Writer(folder)
    with pytest.raises(OSError, match=r"too large.*00000\.tpk"):
        writer.extend(map(sample, range(5000)))
    for call in writer.close, lambda: writer.append(1):
        with pytest.raises(ValueError, match="stopped by OSError"):
            call()


def test_a_write_that_fails_half_way(tmp_path):
    run_function(fill_the_disk, str(tmp_path))
    with pytest.raises(UnpackError, match="has not finished"):
        Dataset(tmp_path)
    assert len(Dataset(tmp_path, partial=True)) == 0


def test_the_writer_s_memory_is_bounded(tmp_path):
    row = {"id": 1, "tokens": np.arange(100), "weights": np.arange(100.0)}
    with Writer(tmp_path) as writer:
        assert peak_growth(lambda: writer.extend(itertools.repeat(row, 50_000))) < 3 * MB
    assert os.path.getsize(Dataset(tmp_path).shards[0]) > 40 * MB


def test_threads_share_a_writer_and_a_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(_reader, "_MAX_OPEN_SHARDS", 2)
    parts = [range(it, 4000, 4) for it in range(4)]
    with ThreadPoolExecutor(4) as pool:
        with Writer(tmp_path, shard_bytes=30_000) as writer:
            list(pool.map(lambda part: writer.extend(map(sample, part)), parts))
        data = Dataset(tmp_path)
        ids = data.column("id")
        for number, part in enumerate(parts):
            assert ids[ids % 4 == number].tolist() == list(part)
        orders = np.random.default_rng(0).integers(4000, size=(8, 200))
        for order, samples in zip(orders, pool.map(data.__getitems__, orders), strict=True):
            assert_holds(samples, ids[order].tolist())


def fork_with_both_open(root):
    data = Dataset(write(f"{root}/read", range(3000)))
    data[0]
    with Writer(f"{root}/written") as writer:
        writer.extend(map(sample, range(500)))
        if (child := os.fork()) == 0:
            assert_holds(data.__getitems__([2999, 1]), [2999, 1])
            for call in writer.close, lambda: writer.append(1):
                with pytest.raises(RuntimeError, match="after a fork"):
                    call()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    assert_holds(Dataset(f"{root}/written"), range(500))


def test_a_forked_child_reads_and_leaves_the_writer_alone(tmp_path):
    run_function(fork_with_both_open, str(tmp_path))
