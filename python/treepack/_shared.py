"""One read-only copy of a tree for any number of processes."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from treepack import _native, _system, codec
from treepack._view import View
from treepack.errors import TreepackError


def share(tree: object) -> Shared:
    """Pack `tree` once into sealed shared memory, and return a handle that pickles in a few bytes.

    The handle has `len`, and indexing it unpacks that item alone, with read-only arrays. So it
    serves as a map-style dataset that workers do not duplicate. Linux only.
    """
    _system.require_linux("share")
    import fcntl

    plan = _native.Plan(tree)
    # Past a cgroup's limit the kernel would kill the process rather than fail the write.
    if plan.size > _system.memory_limit():
        raise MemoryError(f"the tree takes {plan.size} bytes, which is more than the memory here")
    flags = os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING
    with open(os.memfd_create("treepack-share", flags), "wb") as file:
        plan.write_to(file.write)
        file.flush()
        seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
        shared = Shared(os.dup(file.fileno()))
    if not isinstance(shared._root, Sized):
        raise TypeError(f"share needs a tree that has items, not {type(tree).__name__}")
    return shared


class Shared:
    """A tree in shared memory, which lasts while any process has a handle or one of its arrays."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._root: Any = codec.view(_native.map_file(f"/proc/self/fd/{descriptor}", False))

    def __len__(self) -> int:
        return len(self._root)

    def __getitem__(self, key: Any) -> Any:
        item = self._root[key]
        return item.unpack(trusted=True) if isinstance(item, View) else item

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self._root, Mapping):
            return iter(self._root)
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
        if name in ("_root", "_descriptor"):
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
