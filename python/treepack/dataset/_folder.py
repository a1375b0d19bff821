"""The files of a dataset's folder, as docs/format.md lays them out."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from treepack.codec import pack, unpack
from treepack.codec._frames import MappedFile
from treepack.errors import UnpackError

VERSION = 1
_FILE = re.compile(r"([^.].*)\.(?:done|([0-9a-f]{12})\.(?:writing|([0-9]{5,})\.tpk))", re.DOTALL)


class Entry(NamedTuple):
    """A shard. What its writer recorded of it is None if it was given by path, or found partial."""

    path: str
    rows: int | None = None
    size: int | None = None


@dataclasses.dataclass
class Part:
    """The files of one writer's name."""

    is_done: bool = False
    unfinished: list[str] = dataclasses.field(default_factory=list)
    # The numbers of the shards of each attempt.
    shards: dict[str, set[int]] = dataclasses.field(default_factory=dict)


def shard_name(name: str, attempt: str, number: int) -> str:
    return f"{name}.{attempt}.{number:05}.tpk"


def marker_name(name: str, attempt: str) -> str:
    return f"{name}.{attempt}.writing"


def manifest_name(name: str) -> str:
    return f"{name}.done"


def parts(files: list[str]) -> dict[str, Part]:
    found: dict[str, Part] = collections.defaultdict(Part)
    for match in filter(None, map(_FILE.fullmatch, files)):
        name, attempt, number = match.groups()
        if attempt is None:
            found[name].is_done = True
        elif number is None:
            found[name].unfinished.append(attempt)
        else:
            found[name].shards.setdefault(attempt, set()).add(int(number))
    return dict(found)


def manifest(attempt: str, rows: list[int], sizes: list[int]) -> bytes:
    return pack({"part": VERSION, "attempt": attempt, "rows": rows, "sizes": sizes}, checksum=True)


def read_manifest(folder: str, name: str) -> tuple[str, list[int], list[int]]:
    path = os.path.join(folder, manifest_name(name))
    with naming(path):
        tree = versioned(unpack(MappedFile(path).only_frame()), "part")
        match tree:
            case {"attempt": str(attempt), "rows": list(rows), "sizes": list(sizes)} if (
                re.fullmatch("[0-9a-f]{12}", attempt)
                and len(rows) == len(sizes)
                and all(type(number) is int and number >= 0 for number in rows + sizes)
            ):
                return attempt, rows, sizes
        raise UnpackError("it is not a writer's list of shards")


def versioned(tree: Any, key: str) -> Any:
    """`tree` if it is a dict with this version under `key`, and else None."""
    version = tree.get(key) if type(tree) is dict else None
    if type(version) is int and version > VERSION:
        raise UnpackError(f"the dataset is too new: it has layout {version}; upgrade treepack")
    return tree if type(version) is int and version == VERSION else None


def survey(folder: str) -> tuple[list[Entry], list[str], int]:
    """The whole shards in order, what keeps them from being all, and how many writers there are."""
    found = parts(os.listdir(folder))
    if not found:
        raise UnpackError(f"{folder!r} holds no dataset: no Writer has begun in it")
    entries, faults, prefix = [], [], os.path.join(folder, "")
    for name, part in sorted(found.items()):
        for attempt in part.unfinished:
            marker = prefix + marker_name(name, attempt)
            faults.append(f"the writer {name!r} has not finished: {marker!r} is still there")
        if part.is_done:
            attempt, rows, sizes = read_manifest(folder, name)
            present = part.shards.get(attempt, set())
            for number, facts in enumerate(zip(rows, sizes, strict=True)):
                path = prefix + shard_name(name, attempt, number)
                if number in present:
                    entries.append(Entry(path, *facts))
                else:
                    faults.append(f"the shard {path!r} is missing")
            continue
        if not part.unfinished:
            faults.append(f"{prefix + manifest_name(name)!r} is missing, and its shards are there")
        # Two attempts hold the same samples, so only the one that got furthest counts.
        if part.shards:
            attempt = max(sorted(part.shards), key=lambda it: len(part.shards[it]))
            numbers = sorted(part.shards[attempt])
            entries += [Entry(prefix + shard_name(name, attempt, number)) for number in numbers]
    return entries, faults, len(found)


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    try:
        yield
    except UnpackError as error:
        raise UnpackError(f"{error.cause}, in {path!r}", error.path) from None
