"""The samples in JSON Lines and Parquet files, read as a stream."""

from __future__ import annotations

import collections
import contextlib
import gzip
import io
import json
import os
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from treepack.cli._sources import _need, _reading
from treepack.errors import UnpackError

# It is told how many of the file's bytes have been dealt with.
Progress = Callable[[int], object]
Reader = Callable[[str, Progress], Iterator[Any]]

_DAMAGE = EOFError, zlib.error, gzip.BadGzipFile, UnicodeError
_PROGRESS_LINES = 256
_BATCH_BYTES, _BATCH_ROWS = 16 << 20, 4096


def reader_of(path: str, found: str) -> tuple[str, Reader] | None:
    """The format's name and its reader, if the file, which sniffs as `found`, is one of samples."""
    if found == "parquet":
        return "Parquet", _parquet
    if found not in ("gzip", "unknown"):
        return None
    start = ""
    # What cannot be read here is reported by whichever reader gets the file.
    with open(path, "rb") as file, contextlib.suppress(*_DAMAGE), _text(file) as text:
        while not start and (character := text.read(1)):
            start = character.strip()
    # Lines of strings or numbers could be any text, so there the name must say it.
    is_named = path.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))
    return ("JSON Lines", _json_lines) if is_named or start.startswith(("{", "[")) else None


def _text(file: io.BufferedReader) -> IO[str]:
    """Bytes that are not of the encoding become surrogates, so that their line can be named."""
    content: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    encoding = json.detect_encoding(content.peek(4)[:4])
    return io.TextIOWrapper(content, encoding, "surrogateescape")


def _json_lines(path: str, progress: Progress) -> Iterator[Any]:
    decode = json.JSONDecoder(object_pairs_hook=_distinct).decode
    number, count, sample = 0, 0, None
    with open(path, "rb") as file:
        try:
            with _text(file) as lines:
                for number, line in enumerate(lines, 1):
                    # Files that were joined have a byte-order mark in the middle.
                    if text := line.lstrip("\ufeff").rstrip():
                        sample, count = _parse(decode, text, number), count + 1
                        yield sample
                    if number % _PROGRESS_LINES == 0:
                        progress(file.tell())
        except _DAMAGE as error:
            cause = f"the file is truncated or damaged after line {number} ({error})"
            raise UnpackError(cause) from None
    if count == 0:
        raise UnpackError("it has only blank lines")
    if count == 1 and type(sample) is list and any(type(item) is dict for item in sample):
        raise UnpackError("it is one JSON array, not JSON Lines: put each sample on its own line")


def _parse(decode: Callable[[str], Any], text: str, number: int) -> Any:
    try:
        if not text.isascii():
            text.encode()
        return decode(text)
    except UnicodeEncodeError as error:
        raise UnpackError(f"line {number}, column {error.start + 1}: it is not UTF-8") from None
    except json.JSONDecodeError as error:
        cause = f"not one JSON value ({error.msg.removesuffix(' at')})"
        raise UnpackError(f"line {number}, column {error.colno}: {cause}") from None
    except (ValueError, RecursionError) as error:
        raise UnpackError(f"line {number}: {error}") from None


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise ValueError(f"the key {_repeated([key for key, _ in pairs])!r} is there twice")
    return entries


def _repeated(names: list[str]) -> str:
    return collections.Counter(names).most_common(1)[0][0]


def _parquet(path: str, progress: Progress) -> Iterator[Any]:
    arrow, parquet = _need("pyarrow", "arrow"), _need("pyarrow.parquet", "arrow")
    options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
    with _reading("the Parquet file"), parquet.ParquetFile(path, **options) as file:
        names, facts, done = file.schema_arrow.names, file.metadata, 0
        if len(set(names)) < len(names):
            raise UnpackError(f"it has two columns named {_repeated(names)!r}")
        size = sum(facts.row_group(it).total_byte_size for it in range(facts.num_row_groups))
        rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES * facts.num_rows // max(size, 1))
        for batch in file.iter_batches(rows):
            columns = [_values(arrow, *it) for it in zip(batch.columns, names, strict=True)]
            for row in zip(*columns, strict=True):
                yield dict(zip(names, row, strict=True))
            done += batch.num_rows
            progress(os.path.getsize(path) * done // max(facts.num_rows, 1))


def _values(arrow: Any, column: Any, name: str) -> list[Any]:
    """A list of numbers becomes an array of their type, unless it has a null."""
    types, kind = arrow.types, column.type
    if isinstance(kind, arrow.FixedShapeTensorType):
        tensors = iter(
            column.drop_null().to_numpy_ndarray() if column.null_count < len(column) else ()
        )
        return [next(tensors) if is_valid else None for is_valid in column.is_valid().to_pylist()]
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    if not is_list or not (types.is_integer(kind.value_type) or types.is_floating(kind.value_type)):
        return _objects(arrow, column, name)
    if column.null_count or column.flatten().null_count:
        return [
            row.values.to_numpy() if row.is_valid and not row.values.null_count else row.as_py()
            for row in column
        ]
    ends = np.cumsum(_need("pyarrow.compute").list_value_length(column).to_numpy())
    return np.split(column.flatten().to_numpy(), ends[:-1]) if len(column) else []


def _objects(arrow: Any, column: Any, name: str) -> list[Any]:
    try:
        values: list[Any] = column.to_pylist()
        # Arrow drops these nanoseconds, and the shapes of nested tensors, without a word.
        if "time64[ns]" in str(column.type) and not arrow.array(values, column.type).equals(column):
            raise ValueError("a time of day has nanoseconds")
        if "fixed_shape_tensor" in str(column.type):
            raise ValueError("it has tensors inside another type")
    except (ValueError, OverflowError) as error:
        raise UnpackError(f"Python has no exact value for the column {name!r}: {error}") from None
    return values
