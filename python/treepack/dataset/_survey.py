"""Which shards a folder has, in what order, and whether they are all there."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from treepack.dataset import _folder
from treepack.dataset._folder import Manifest, Part
from treepack.errors import UnpackError

_NAMES_SHOWN = 8


class Entry(NamedTuple):
    """A shard. What its writer recorded of it is None if it was given by path, or found partial."""

    path: str
    rows: int | None = None
    size: int | None = None
    # Of a shard that no writer's list describes: what it held when it was first opened.
    fingerprint: int | None = None


class Survey(NamedTuple):
    # The whole shards, in order.
    entries: list[Entry]
    # What keeps them from being all.
    faults: list[str]
    writers: int


def survey(folder: str) -> Survey:
    parts = _folder.parts(os.listdir(folder))
    if not parts:
        raise UnpackError(f"{folder!r} holds no dataset: no Writer has begun in it")
    found = {name: _survey_part(folder, name, part) for name, part in parts.items()}
    is_layout_1 = any(manifest and manifest.layout == 1 for manifest, _, _ in found.values())
    entries, faults, manifests = [], [], {}
    for name in sorted(found, key=None if is_layout_1 else natural_order):
        manifests[name], own_entries, own_faults = found[name]
        entries += own_entries
        faults += own_faults
    return Survey(entries, _miscounted(manifests) + faults, len(found))


def natural_order(name: str) -> tuple[list[Any], str]:
    """Text and numbers take turns in the list, so like is compared with like."""
    pieces = re.split("([0-9]+)", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def _survey_part(
    folder: str, name: str, part: Part
) -> tuple[Manifest | None, list[Entry], list[str]]:
    """`part` is from a listing of the folder, which a writer may have changed since."""
    manifest = _folder.read_manifest(folder, name)
    while manifest is not None:
        entries, missing = _listed_shards(folder, name, manifest, part)
        # Shards go once their part has been replaced. Then the new part counts.
        if not missing or (newer := _folder.read_manifest(folder, name)) == manifest:
            ended = {manifest.attempt, *manifest.superseded}
            running = [attempt for attempt in part.unfinished if attempt not in ended]
            if running and manifest.layout > 1 and not _has_tally(folder, name):
                # They are older than the part, whose writer did not list so large a folder.
                running = []
            faults = [f"the shard {path!r} is missing" for path in missing]
            return manifest, entries, _unfinished(folder, name, running) + faults
        manifest = newer
    path = os.path.join(folder, _folder.manifest_name(name))
    faults = _unfinished(folder, name, part.unfinished)
    faults = faults or [f"{path!r} is missing, and its shards are there"]
    # Two attempts hold the same samples, so only the one that got furthest counts.
    attempt = max(sorted(part.shards), key=lambda other: len(part.shards[other]), default="")
    files = (_folder.shard_name(name, attempt, it) for it in sorted(part.shards.get(attempt, ())))
    return None, [Entry(os.path.join(folder, file)) for file in files], faults


def _has_tally(folder: str, name: str) -> bool:
    return _folder.exists(os.path.join(folder, _folder.tally_name(name)))


def _listed_shards(
    folder: str, name: str, manifest: Manifest, part: Part
) -> tuple[list[Entry], list[str]]:
    """Those that are there, and the paths of the rest."""
    entries, missing, prefix = [], [], os.path.join(folder, "")
    seen = part.shards.get(manifest.attempt, ())
    for number, (rows, size) in enumerate(zip(manifest.rows, manifest.sizes, strict=True)):
        path = prefix + _folder.shard_name(name, manifest.attempt, number)
        if number in seen or _folder.exists(path):
            entries.append(Entry(path, rows, size))
        else:
            missing.append(path)
    return entries, missing


def _unfinished(folder: str, name: str, attempts: list[str]) -> list[str]:
    markers = (os.path.join(folder, _folder.marker_name(name, attempt)) for attempt in attempts)
    return [f"the writer {name!r} has not finished: {path!r} is still there" for path in markers]


def _miscounted(manifests: dict[str, Manifest | None]) -> list[str]:
    """What is stale or missing, going by the number of parts that the writers were told."""
    finished = {name: manifest for name, manifest in manifests.items() if manifest}
    if all(manifest.parts is None for manifest in finished.values()):
        return []
    latest = max(finished, key=lambda name: finished[name].time)
    count, faults = finished[latest].parts, []
    stale = {name: it.parts for name, it in finished.items() if it.parts != count}
    if stale:
        faults.append(
            f"stale parts: {_some(stale)}, written with parts={next(iter(stale.values()))} where "
            f"the latest, {latest!r}, has parts={count} (write them again, or remove their files)"
        )
    names = [name for name in manifests if name not in stale]
    if count is not None and len(names) > count:
        faults.append(f"the job has {count} parts, and there are {len(names)}: {_some(names)}")
    elif count is not None and len(names) < count:
        missing = _missing_names(names, count)
        which = f"missing: {_some(missing)}" if missing else f"there are only {_some(names)}"
        faults.append(f"{count - len(names)} of the job's {count} parts never began ({which})")
    return faults


def _missing_names(names: list[str], count: int) -> list[str]:
    """The first few, if the names differ only in a number that counts from 0 or from 1."""
    matches = [re.fullmatch("(.*?)([0-9]+)([^0-9]*(?:-of-[0-9]+)?)", name) for name in names]
    pieces = [match.groups() for match in matches if match]
    if len(pieces) < len(names) or len({(start, end) for start, _, end in pieces}) > 1:
        return []
    (start, _, end), numbers = pieces[0], {int(number) for _, number, _ in pieces}
    first, width = int(count in numbers), min(len(number) for _, number, _ in pieces)
    if not all(first <= number < first + count for number in numbers):
        return []
    # No more are tried than can be shown, whatever count a damaged folder claims.
    tried = range(first, first + min(count, len(names) + _NAMES_SHOWN + 1))
    return [f"{start}{number:0{width}}{end}" for number in tried if number not in numbers]


def _some(names: Collection[str]) -> str:
    more = ", ..." if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, list(names)[:_NAMES_SHOWN])) + more
