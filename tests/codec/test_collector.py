"""The codec may pause the garbage collector, but nobody else can tell."""

import contextlib
import gc
import weakref

import pytest

from treepack import TreepackError, pack, register, unpack, view

ROWS = [{"id": index, "tags": [str(index)]} for index in range(5000)]


class Probe:
    def __init__(self, action=None):
        self.action = action


@pytest.fixture(params=[True, False], ids=["enabled", "disabled"])
def enabled(request):
    (gc.enable if request.param else gc.disable)()
    yield request.param
    gc.enable()


def test_every_call_leaves_the_collector_as_it_was(enabled):
    register(Probe, encode=lambda _: 0, decode=lambda state: 1 / state)
    frame, thresholds = pack([ROWS, "BROKEN"]), gc.get_threshold()
    for call in (
        lambda: pack(ROWS),
        lambda: pack([ROWS, object()]),
        lambda: unpack(frame),
        lambda: unpack(frame, max_size=100_000),
        lambda: unpack(frame.replace(b"BROKEN", b"\xff" * 6)),
        lambda: unpack(pack([ROWS, Probe()])),
        lambda: view(frame)[0].unpack(),
    ):
        with contextlib.suppress(TreepackError):
            call()
        assert (gc.isenabled(), gc.get_threshold()) == (enabled, thresholds)


def test_hooks_see_the_callers_setting(enabled):
    seen = []

    def look(_):
        seen.append(gc.isenabled())

    register(Probe, encode=look, decode=look)
    unpack(pack([ROWS, Probe(), ROWS]))
    assert seen == [enabled, enabled]


def test_a_hook_can_change_the_setting(enabled):
    register(Probe, encode=lambda _: 0, decode=lambda _: (gc.disable if enabled else gc.enable)())
    unpack(pack([ROWS, Probe(), ROWS]))
    assert gc.isenabled() != enabled


def test_a_hook_that_walks_the_heap_meets_no_unfinished_container():
    def walk(_):
        for found in gc.get_objects(0):
            if type(found) in (list, tuple):
                list(found)

    register(Probe, encode=lambda _: 0, decode=walk)
    tree = [[1, Probe(), (2, Probe())], (Probe(), [3]), {"a": Probe()}]
    assert unpack(pack(tree)) == [[1, None, (2, None)], (None, [3]), {"a": None}]


@pytest.mark.parametrize("tree", [[[]], ([],), {"a": []}, [{"a": []}] * 3, [([], 1)] * 3], ids=repr)
def test_a_cycle_made_from_a_result_is_collected(tree):
    inner = result = unpack(pack(tree))
    while inner:
        inner = inner["a"] if isinstance(inner, dict) else inner[0]
    inner += [result, Probe()]
    alive = weakref.ref(inner[1])
    del inner, result
    gc.collect()
    assert alive() is None
