"""`Executor`'s arguments and results own their memory, and the pool keeps none of it."""

import multiprocessing
import os
import time
import weakref

import numpy as np
import psutil
import pytest

from channel.marks import needs_proc
from channel.measuring import shared_memory
from channel.workers import CONTEXT, LONG, MB, join, private_memory, start, until
from treepack import Executor, Ragged


class Box:
    def __init__(self, array):
        self.array = array


def tree_of(size, value):
    array = np.full(size, value, np.float32)
    return [array, array + 0], Box(array + 0), Ragged(array + 0, [0, size]), np.ma.array(array + 0)


def arrays_in(tree):
    rows, box, ragged, masked = tree
    return [*rows, box.array, ragged.values, masked.data]


def divide(tree):
    for array in arrays_in(tree):
        array /= 255


@pytest.mark.parametrize("size", [10, 100_000])
def test_neither_a_fork_nor_a_later_task_changes_a_result(size):
    with Executor(1) as pool:
        trees = [pool.submit(tree_of, size, value).result() for value in (1, 2, 3)]
        join(start(divide, trees[0]))
    for value, tree in enumerate(trees, 1):
        assert all((array == value).all() for array in arrays_in(tree))
        assert all(array.flags.owndata for array in tree[0])


kept = []


def keep(tree):
    kept.append(tree)
    join(start(divide, tree))
    return [{float(array.mean()) for array in arrays_in(it)} for it in kept]


def test_neither_a_fork_nor_a_later_task_changes_an_argument():
    with Executor(1, CONTEXT) as pool:
        assert pool.submit(keep, tree_of(100_000, 1)).result() == [{1}]
        assert pool.submit(keep, tree_of(100_000, 2)).result() == [{1}, {2}]


@needs_proc
def test_results_take_no_shared_memory_and_are_freed_when_dropped():
    shared, private = shared_memory(), private_memory()
    with Executor(4) as pool:
        results = list(pool.map(np.ones, [MB] * 56))
        assert shared_memory() - shared < 40 * MB
        assert all(result.sum() == MB for result in results)
        del results
        until(lambda: shared_memory() - shared < MB)
        assert private_memory() - private < 100 * MB


def big_and_small():
    return np.ones(5 * MB), np.ones(10_000)


@needs_proc
def test_part_of_a_result_does_not_keep_the_rest():
    before = shared_memory() + private_memory()
    with Executor(1) as pool:
        small = [pool.submit(big_and_small).result()[1] for _ in range(6)]
        until(lambda: shared_memory() + private_memory() - before < 20 * MB)
    assert np.sum(small) == 60_000


def refuse(array):
    raise ValueError(len(array))


@pytest.mark.parametrize("task", [len, np.negative, refuse])
def test_nothing_idle_holds_an_argument_or_a_result(task):
    # A forked worker would inherit the holes in this heap, where freed memory stays resident.
    with Executor(1, multiprocessing.get_context("spawn")) as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        # A spawned worker grows when it imports this module.
        pool.submit(task, np.ones(1)).exception(LONG)
        before, shared = worker.memory_info().rss, shared_memory()
        argument = weakref.ref(array := np.ones(8 * MB))
        future = pool.submit(task, array)
        future.exception(LONG)
        future, array = weakref.ref(future), None
        until(lambda: argument() is None and future() is None)
        until(lambda: worker.memory_info().rss - before < 20 * MB)
        assert shared_memory() - shared < MB


def test_a_dead_worker_s_memory_is_freed():
    shared = shared_memory()
    with Executor(1) as pool:
        pid = pool.submit(os.getpid).result()
        pool.submit(np.ones, MB).result()
        future = pool.submit(time.sleep, LONG)
        time.sleep(0.2)
        psutil.Process(pid).kill()
        future.exception(LONG)
        assert shared_memory() - shared < MB
