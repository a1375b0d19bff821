"""A folder of parts, as Spark, Hive, Dask and pyarrow write it."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from treepack.cli import _terminal
from treepack.cli._samples import files, json_files
from treepack.dataset._listing import natural_order
from treepack.errors import UnpackError

_NULL = "__HIVE_DEFAULT_PARTITION__"
# Matches a partition value that can become an int. "007" does not match: it would lose its zeros.
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
# The log folders of table formats that are refused. Such a table keeps files with deleted rows, and
# only its log says which files are current.
_TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
# Metadata files that Hugging Face keeps beside the parts. They hold no samples.
_DESCRIPTIONS = "dataset_info.json", "dataset_infos.json", "dataset_dict.json"


def find(folder: str) -> files.Samples:
    root = Path(folder)
    parts = [path.relative_to(root) for path in _walk(root)]
    if not parts:
        raise UnpackError("the folder holds no Parquet or JSON files")
    # Check every part's format first, so that a stray file does not fail the job hours later.
    formats = {_open(root, part).format: part for part in parts}
    if files.PARQUET in formats and len(formats) > 1:
        examples = " and ".join(map(str, formats.values()))
        raise UnpackError(f"the folder holds both Parquet and JSON files: {examples}")
    if files.PARQUET in formats:
        _warn_of_other_columns(root, parts)
    name = f"{_terminal.counted(len(parts), 'part')} of {' and '.join(sorted(formats))}"
    size = sum(os.path.getsize(root / part) for part in parts)
    return files.Samples(name, size, functools.partial(_read, root, _partitions(parts)))


def _walk(folder: Path) -> Iterator[Path]:
    """The parts under `folder`, in natural order."""
    for name in sorted(os.listdir(folder), key=natural_order):
        path = folder / name
        if table := _TABLE_LOGS.get(name):
            raise UnpackError(
                f"it holds a {table} table, whose files include deleted rows: "
                "export the table to plain Parquet first"
            )
        is_in_progress = name == "_temporary" and not (folder / "_SUCCESS").exists()
        if is_in_progress and any(entry.is_file() for entry in path.rglob("*")):
            raise UnpackError(f"the job that writes it has not finished: {path} still has files")
        if name in _DESCRIPTIONS:
            continue
        # Skip markers and checksums, such as _SUCCESS and .part-0.crc, but keep folders like _k=1.
        if name.startswith(".") or (name.startswith("_") and "=" not in name):
            continue
        if path.is_dir():
            yield from _walk(path)
        # Spark writes an empty JSON file for a task with no rows.
        elif path.stat().st_size or not json_files.is_named(name, ".json", ".jsonl", ".ndjson"):
            yield path


def _open(root: Path, part: Path, rows_before: int = 0) -> files.Samples:
    with _naming_in_errors(part):
        if samples := files.find(str(root / part), rows_before):
            return samples
        raise UnpackError("it is not Parquet or JSON; move it out of the folder")


@contextlib.contextmanager
def _naming_in_errors(part: Path) -> Iterator[None]:
    try:
        yield
    except UnpackError as error:
        raise UnpackError(f"{part}: {error}") from None


def _warn_of_other_columns(root: Path, parts: list[Path]) -> None:
    from treepack.cli._samples import parquet

    first = None
    for part in parts:
        with _naming_in_errors(part):
            types = parquet.column_types(str(root / part))
        first = types if first is None else first
        if names := [name for name in first | types if first.get(name) != types.get(name)]:
            difference = f"{parts[0]} and {part} differ in the column {names[0]!r}"
            _terminal.warn(str(root), f"{difference}; each sample has the columns of its own part")
            return


def _partitions(parts: list[Path]) -> dict[Path, dict[str, Any]]:
    """For each part, the columns that its `key=value` folders stand for."""
    partitions: dict[Path, dict[str, Any]] = {part: {} for part in parts}
    for part, columns in partitions.items():
        for folder in part.parent.parts:
            if "=" in folder:
                key, value = map(urllib.parse.unquote, folder.split("=", 1))
                if key in columns:
                    raise UnpackError(f"{part}: its folders give {key!r} two values")
                columns[key] = None if value == _NULL else value
    for key in {key for columns in partitions.values() for key in columns}:
        present = [columns for columns in partitions.values() if columns.get(key) is not None]
        if all(_INTEGER.fullmatch(columns[key]) for columns in present):
            for columns in present:
                columns[key] = int(columns[key])
    return partitions


def _read(
    root: Path, partitions: dict[Path, dict[str, Any]], progress: Callable[[int], object]
) -> Iterator[Any]:
    count = bytes_before = 0

    def report(done: int) -> None:
        progress(bytes_before + done)

    for part, columns in partitions.items():
        samples = _open(root, part, count)
        with _naming_in_errors(part):
            for sample in samples.read(report):
                if columns and type(sample) is not dict:
                    raise UnpackError("only an object can take the columns in its folders' names")
                # polars also stores the partition column in the file. That copy has the true type.
                for key, value in columns.items():
                    sample.setdefault(key, value)
                count += 1
                yield sample
        bytes_before += samples.size
