"""A small frame cannot demand huge memory or time, however it is opened."""

import contextlib
import io
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest

import golden.cases  # noqa: F401 (registers the classes that some frames name)
import treepack
from format.caps import cap_memory, time_cap
from format.craft import Craft
from format.demands import DEMANDS, FREE_ITEMS
from format.explore import explore, outline
from support.memory import MB, linux_only, peak_growth
from treepack import UnpackError
from treepack._native import Items

pytestmark = linux_only

USES = {
    "unpack": treepack.unpack,
    "view": lambda frame: explore(treepack.view(frame), 3),
    "gather": lambda frame: Items(frame, None).to_frame(),
    "inspect": outline,
    "iter_read, copying": lambda frame: list(treepack.iter_read(io.BytesIO(frame), copy=True)),
}


@pytest.fixture(scope="module")
def capped():
    """Calls a function in another process, which a cap may end."""
    pools = []

    def call(function, *arguments):
        if not pools:
            context = multiprocessing.get_context("spawn")
            pools.append(ProcessPoolExecutor(1, context, cap_memory, (2000 * MB,)))
        try:
            return pools[0].submit(function, *arguments).result()
        except BrokenProcessPool:
            pools.clear()
            pytest.fail("the process crashed or ran out of time", pytrace=False)

    yield call
    for pool in pools:
        pool.shutdown()


def growth(use, frame):
    def attempt():
        with time_cap(10), contextlib.suppress(UnpackError):
            return USES[use](frame)

    return peak_growth(attempt)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", DEMANDS)
def test_a_demand_is_refused_or_cheap(name, use, capped):
    frame = DEMANDS[name]()
    default_limit = (64 << 20) + 256 * len(frame)
    assert capped(growth, use, frame) < 2 * default_limit


def growth_at_the_limit(name, limit):
    """Of the longest list of these items that `limit` lets through, to within a fifth."""
    count = limit // 16

    def attempt():
        craft = Craft()
        return treepack.unpack(
            craft.frame(craft.list(FREE_ITEMS[name](craft, count), count)), max_size=limit
        )

    while True:
        try:
            return peak_growth(attempt)
        except UnpackError as error:
            assert "max_size" in str(error)
            count = count * 4 // 5


@pytest.mark.parametrize("name", sorted(FREE_ITEMS.keys() - {"mixed"}))
def test_max_size_is_near_the_memory_that_is_used(name, capped):
    assert capped(growth_at_the_limit, name, 8 * MB) < 2 * 8 * MB
