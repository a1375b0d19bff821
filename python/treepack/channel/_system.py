"""What shared memory needs from Linux: a memory limit, and ways to pass a descriptor on."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple


def require_linux(feature: str) -> None:
    if sys.platform != "linux":
        raise NotImplementedError(
            f"{feature} needs Linux. On {sys.platform}, send pack(tree) or Packed(tree) "
            "through multiprocessing's queues"
        )


@functools.cache
def memory_limit() -> int:
    """The machine's memory, or the lowest cgroup limit above this process."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _cgroup_limit_files():
        # Most of the files do not exist, and an unlimited group says "max".
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return min(limits)


def _cgroup_limit_files() -> list[Path]:
    kinds = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}
    files = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller in kinds:
                mount, name = kinds[controller]
                leaf = Path(group.lstrip("/"))
                files += [Path("/sys/fs/cgroup", mount, it, name) for it in (leaf, *leaf.parents)]
    return files


def launching() -> Any:
    """The `Popen` that is pickling its arguments on this thread, if any."""
    from multiprocessing.context import get_spawning_popen

    return get_spawning_popen()


class Passed(NamedTuple):
    """A descriptor on its way to a process that is being launched."""

    duplicate: Any
    launcher: int
    token: bytes

    def claim(self) -> int | None:
        """The child's copy, which the caller then owns. It is given once, and only to the child."""
        if self.launcher == os.getpid() or self.token in _claimed:
            return None
        _claimed.add(self.token)
        descriptor: int = self.duplicate.detach()
        return descriptor


_claimed: set[bytes] = set()


def passed_at_launch(descriptor: int) -> Passed:
    """To be called while `launching`."""
    from multiprocessing.reduction import DupFd

    # A launch fails if it is asked to pass one descriptor twice.
    passed: dict[int, Passed] = vars(launching()).setdefault("_treepack_passed", {})
    if descriptor not in passed:
        passed[descriptor] = Passed(DupFd(descriptor), os.getpid(), os.urandom(8))
    return passed[descriptor]


class OpenFile(NamedTuple):
    """Where a running process has a file open."""

    pid: int
    descriptor: int
    inode: tuple[int, int]

    @classmethod
    def of(cls, descriptor: int) -> OpenFile:
        return cls(os.getpid(), descriptor, _inode(descriptor))

    def locate(self, path: Path | None = None) -> int:
        """An `O_PATH` descriptor of the file, by its `path` if it has one.

        The number may mean something else by now, and this kind of opening disturbs nothing.
        """
        found = os.open(path or f"/proc/{self.pid}/fd/{self.descriptor}", os.O_PATH)
        if _inode(found) != self.inode:
            os.close(found)
            raise FileNotFoundError("it has been closed")
        return found

    def explain(self, what: str, error: Exception) -> str:
        need = "be on this machine, and keep it open until it is unpickled"
        if isinstance(error, PermissionError):
            need = (
                "belong to this user. Linux also hides the files of one that has called setuid, "
                f"so pass the {what} as an argument of Process, or let a fork inherit it"
            )
        return (
            f"cannot reach the {what} through process {self.pid}, which pickled it ({error}). "
            f"That process must {need}"
        )


def _inode(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino
