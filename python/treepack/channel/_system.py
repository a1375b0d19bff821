"""What shared memory needs from Linux: a memory limit, and ways to pass a descriptor on."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from treepack.channel import _python_internals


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
            _, controller, group_path = line.split(":", 2)
            if controller in kinds:
                mount, name = kinds[controller]
                leaf = Path(group_path.lstrip("/"))
                files += [
                    Path("/sys/fs/cgroup", mount, group, name) for group in (leaf, *leaf.parents)
                ]
    return files


class Passed(NamedTuple):
    """A descriptor on its way to a process that is being launched."""

    duplicate: Any
    launcher: int
    token: bytes

    def claim(self) -> int | None:
        """Return the inherited descriptor, which the caller then owns.

        Returns None in the parent, and if it has been claimed already.
        """
        if self.launcher == os.getpid() or self.token in _claimed:
            return None
        _claimed.add(self.token)
        descriptor: int = self.duplicate.detach()
        return descriptor


# The tokens of the descriptors that this process has claimed.
_claimed: set[bytes] = set()
# For each `Popen`, the descriptors passed so far. A launch fails if it passes one twice.
_passed: weakref.WeakKeyDictionary[Any, dict[int, Passed]] = weakref.WeakKeyDictionary()


def passed_at_launch(descriptor: int) -> Passed:
    """Pass `descriptor` to the process that this thread is spawning."""
    passed = _passed.setdefault(_python_internals.spawning_popen(), {})
    if descriptor not in passed:
        duplicate = _python_internals.pass_to_child(descriptor)
        passed[descriptor] = Passed(duplicate, os.getpid(), os.urandom(8))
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
        """Open the file with `O_PATH`, through `path` if there is one, or else through `/proc`.

        The other process may have reused the descriptor's number for a pipe or a device. Opening
        with `O_PATH` has no effect on those, and the inode then shows the mistake.
        """
        found = os.open(path or f"/proc/{self.pid}/fd/{self.descriptor}", os.O_PATH)
        if _inode(found) != self.inode:
            os.close(found)
            raise FileNotFoundError("it has been closed")
        return found

    def explain(self, what: str, error: Exception) -> str:
        """The message of the error for a handle that could not be opened."""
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
