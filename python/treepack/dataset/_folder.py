"""The names and the manifests in a dataset's folder, as docs/format.md specifies them."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from treepack._io import atomic, paths, stores
from treepack._io.paths import Url
from treepack._io.sources import open_source, read_last_frame
from treepack.codec import pack, unpack
from treepack.errors import UnpackError

LAYOUT = 2
_FILE = re.compile(r"([^.].*)\.(?:done|([0-9a-f]{12})\.(?:writing|([0-9]{5,})\.tpk))", re.DOTALL)


@dataclasses.dataclass
class PartFiles:
    """The files that belong to one part, as a listing of the folder shows them."""

    # The ids of the attempts that have a marker.
    unfinished: list[str] = dataclasses.field(default_factory=list)
    # The shard numbers of each attempt, by its id.
    shards: dict[str, set[int]] = dataclasses.field(default_factory=dict)


class Manifest(NamedTuple):
    """The content of a finished part's `.done` file."""

    attempt: str
    # The number of samples and the number of bytes in each shard.
    rows: list[int]
    sizes: list[int]
    # How many parts the whole job has, if the writer was given `parts=`.
    parts: int | None
    # When the part finished, in nanoseconds since 1970. Only an error's wording depends on this.
    time: int
    # The other attempts that were unfinished when this one finished.
    superseded: list[str]
    # The frame of the samples' `Summary`, if there is one.
    summary: bytes | None = None
    layout: int = LAYOUT

    def to_frame(self) -> bytes:
        fields = self._asdict()
        return pack({"part": fields.pop("layout"), **fields}, checksum=True)


def shard_name(name: str, attempt: str, number: int) -> str:
    return f"{name}.{attempt}.{number:05}.tpk"


def temporary_name(shard: str) -> str:
    return f".{shard}.tmp"


def final_name(file: str) -> str:
    """The inverse of `temporary_name`. Any other name is returned as it is."""
    return file[1:-4] if file == temporary_name(file[1:-4]) else file


def marker_name(name: str, attempt: str) -> str:
    return f"{name}.{attempt}.writing"


def closing_name(name: str, attempt: str) -> str:
    return f"{name}.{attempt}.closing"


def attempt_counter_name(name: str) -> str:
    return f".{name}.attempts"


def manifest_name(name: str) -> str:
    return f"{name}.done"


def exists(path: str) -> bool:
    """Like `os.path.exists`, but an I/O error is raised, and not mistaken for a missing file."""
    try:
        stores.reported_stat(path) if isinstance(path, Url) else os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def parts(files: Iterable[str]) -> dict[str, PartFiles]:
    """Sort the names in a folder's listing by part. Other files are ignored."""
    found: dict[str, PartFiles] = collections.defaultdict(PartFiles)
    for match in filter(None, map(_FILE.fullmatch, files)):
        name, attempt, number = match.groups()
        part = found[name]
        if number is not None:
            part.shards.setdefault(attempt, set()).add(int(number))
        elif attempt is not None:
            part.unfinished.append(attempt)
    return dict(found)


def part_of_shard(file: str) -> tuple[str, str] | None:
    """The part's name and the attempt's id, if `file` is the name of a shard."""
    match = _FILE.fullmatch(file)
    return (match[1], match[2]) if match and match[3] else None


def read_manifest(folder: str, name: str) -> Manifest | None:
    """The manifest of the part `name`, or None if that part is not finished."""
    path = paths.join(folder, manifest_name(name))
    with errors_naming(path):
        try:
            tree = check_version(_read_small(path), "part", LAYOUT)
        except FileNotFoundError:
            return None
        # Layout 1 has only the first three fields.
        match tree and {"parts": None, "time": 0, "superseded": [], "summary": None} | tree:
            case {
                "attempt": str(attempt),
                "rows": list(rows),
                "sizes": list(sizes),
                "parts": int() | None as count,
                "time": int(time),
                "superseded": list(superseded),
                "summary": bytes() | None as summary,
            } if (
                re.fullmatch("[0-9a-f]{12}", attempt)
                and len(rows) == len(sizes)
                and all(type(number) is int and number >= 0 for number in rows + sizes)
                and all(type(other) is str for other in superseded)
            ):
                return Manifest(
                    attempt, rows, sizes, count, time, superseded, summary, tree["part"]
                )
        raise UnpackError("it is not a writer's list of shards")


def _read_small(path: str) -> Any:
    if isinstance(path, Url):
        return unpack(stores.read_small(path))
    with atomic.once_free(lambda: open_source(path, mmap=False)) as source:
        return unpack(read_last_frame(source))


def check_version(tree: Any, key: str, newest: int) -> Any:
    """Return `tree` if it is a dict with a version under `key`, or None. Refuse a newer version."""
    version = tree.get(key) if type(tree) is dict else None
    if type(version) is int and version > newest:
        raise UnpackError(f"the dataset is too new: it has layout {version}; upgrade treepack")
    return tree if type(version) is int and version >= 1 else None


@contextlib.contextmanager
def errors_naming(path: str) -> Iterator[None]:
    """Add `path` to the message of an `UnpackError` that is raised in the block."""
    try:
        yield
    except UnpackError as error:
        if repr(path) in error.cause:
            raise
        raise UnpackError(f"{error.cause}, in {path!r}", error.path) from None
