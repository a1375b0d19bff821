"""One read-only copy of a tree for any number of processes."""

from __future__ import annotations

import functools
import operator
import os
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from treepack import _native, _system
from treepack.errors import TreepackError
from treepack.ragged import Ragged


def share(tree: object) -> Shared:
    """Pack `tree` once into sealed shared memory, and return a handle that pickles in a few bytes.

    The handle has `len`, and indexing it unpacks that item alone, with read-only arrays. So it
    serves as a map-style dataset that workers do not duplicate. Linux only.
    """
    _system.require_linux("share")
    plan = _native.Plan(tree)
    # Past a cgroup's limit the kernel would kill the process rather than fail the write.
    if plan.size > _system.memory_limit():
        raise MemoryError(f"the tree takes {plan.size} bytes, which is more than the memory here")

    def fill(descriptor: int) -> None:
        with open(descriptor, "wb", closefd=False) as file:
            plan.write_to(file.write)

    shared = Shared(_native.sealed_file(fill))
    if shared._values is None and not _has_rows(tree):
        raise TypeError(
            f"share needs a container, a NumPy array or a Ragged, not {type(tree).__name__}"
        )
    return shared


def _has_rows(leaf: object) -> bool:
    return isinstance(leaf, Ragged) or (isinstance(leaf, np.ndarray) and leaf.ndim > 0)


def _unpack(items: _native.Items, index: int | None) -> Any:
    return items.unpack(index, False, "cpu", None, True, None, None)


class Shared:
    """A tree in shared memory, which lasts while any process has a handle or one of its arrays."""

    _keys: _native.Items | None
    _values: _native.Items | None

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._root = _native.Items(_native.map_file(f"/proc/self/fd/{descriptor}", False))
        self._keys, self._values = self._root.parts(0) or (None, None)

    @functools.cached_property
    def _leaf(self) -> Any:
        return _unpack(self._root, 0)

    @functools.cached_property
    def _rows_by_key(self) -> dict[Any, int]:
        assert self._keys is not None
        return {key: row for row, key in enumerate(_unpack(self._keys, None))}

    def __len__(self) -> int:
        return len(self._leaf if self._values is None else self._values)

    def __getitem__(self, key: Any) -> Any:
        values = self._values
        if values is None:
            return self._leaf[key]
        if self._keys is not None:
            return _unpack(values, self._rows_by_key[key])
        rows = range(len(values))
        if isinstance(key, slice):
            return [_unpack(values, row) for row in rows[key]]
        if not -len(rows) <= operator.index(key) < len(rows):
            raise IndexError(f"index {key} is out of range for {len(rows)} shared items")
        return _unpack(values, rows[key])

    def __contains__(self, key: object) -> bool:
        return key in (iter(self) if self._keys is None else self._rows_by_key)

    def __iter__(self) -> Iterator[Any]:
        if self._keys is not None:
            return iter(self._rows_by_key)
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        if _system.launching() is None:
            return _reopen, (_system.OpenFile.of(self._descriptor),)
        return _arrive, (_system.passed_at_launch(self._descriptor),)


class _Unreachable(Shared):
    """Fails on use, because raising while being unpickled would kill a pool's worker."""

    def __init__(self, why: str) -> None:
        self._why = why

    def __getattr__(self, name: str) -> Any:
        if name in ("_descriptor", "_keys", "_values"):
            raise TreepackError(self._why)
        raise AttributeError(name)


def _arrive(passed: Any) -> Shared:
    descriptor = passed.detach()
    os.set_inheritable(descriptor, False)
    return Shared(descriptor)


def _reopen(origin: _system.OpenFile) -> Shared:
    try:
        return Shared(origin.locate())
    except OSError as error:
        return _Unreachable(origin.explain("shared tree", error))
