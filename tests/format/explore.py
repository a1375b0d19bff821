"""Uses a view in every way that there is, for a bounded number of steps."""

import contextlib
from collections.abc import Mapping

from treepack import View
from treepack._native import Frame
from treepack.cli._summary import summarise

# A sequence need not hold records, or like arrays.
_WRONG_SHAPE = KeyError, TypeError, ValueError


def explore(root, steps, visit=lambda path, leaf: None):
    """Calls `visit` on the leaves it reaches. A step of a path is an item's place in its parent."""
    pending = [((), root)]
    while pending and steps:
        steps -= 1
        path, node = pending.pop()
        if not isinstance(node, View):
            visit(path, node)
            continue
        repr(node)
        keys = list(node) if isinstance(node, Mapping) else range(len(node))
        places = range(len(keys)) if len(keys) < 16 else [0, len(keys) // 2, len(keys) - 1]
        # A key that is not equal to itself, such as NaN, cannot be looked up.
        places = [place for place in places if isinstance(keys, range) or keys[place] in node]
        pending += [((*path, place), node[keys[place]]) for place in places]
        if places and not isinstance(node, Mapping):
            _use_as_rows(node, node[0])


def gather(view):
    """A new frame that holds a list of the view's values, as a dataset makes for a batch."""
    return view._values.to_frame()[0]


def outline(frame):
    """What `python -m treepack inspect` shows of a frame."""
    return summarise(Frame(frame), limit=4, depth=6)


def _use_as_rows(rows, first):
    assert len(rows[1:]) == len(rows) - 1
    rows[:200:7]
    with contextlib.suppress(*_WRONG_SHAPE):
        assert len(rows.to_ragged()) == len(rows)
    if isinstance(first, Mapping) and first:
        with contextlib.suppress(*_WRONG_SHAPE):
            rows.column("id")
        with contextlib.suppress(*_WRONG_SHAPE):
            assert len(rows.column(next(iter(first)))) == len(rows)
