"""pyarrow's tables and record batches, stored as Arrow IPC streams.

An array or a schema is stored as a table that contains only it.
"""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from treepack._libraries.arrow.trim import trim_batch
from treepack._types.kind import Kind, checked_tuple, damaged, quote, value_kind
from treepack._types.pieces import Pieces, is_bytes
from treepack.errors import PackError, UnpackError

_TABLE, _BATCH = "pyarrow.Table", "pyarrow.RecordBatch"
_ARRAY, _CHUNKED, _SCHEMA = "pyarrow.Array", "pyarrow.ChunkedArray", "pyarrow.Schema"
_OPTIONS = pa.ipc.IpcWriteOptions(allow_64bit=True)
# Smaller writes are buffered together, because copying them costs less than a call into Python.
_SMALL_WRITE = 16 << 10


class _Collector(io.RawIOBase):
    """A file that keeps the buffers that Arrow writes to it, so that no column is copied."""

    def __init__(self) -> None:
        self.buffers: list[Any] = []

    def writable(self) -> bool:
        return True

    def write(self, buffer: Any) -> int:
        self.buffers.append(buffer)
        return len(buffer)


def _encode(table: Any) -> Any:
    if not getattr(table, "is_cpu", True):
        raise PackError("the Arrow data is on a device: copy it to the host")
    schema = table.schema
    if extensions := _extension_names(_nested_types(schema.types)):
        known = _extension_names(_nested_types(pa.ipc.read_schema(schema.serialize()).types))
        if known != extensions:
            raise PackError(
                f"the extension type {min({*extensions} - {*known}, default='')!r} would come back "
                "as its storage: call pyarrow.register_extension_type"
            )
    try:
        table.validate(full=True)
    except pa.ArrowInvalid as error:
        raise PackError(f"Arrow finds the data invalid ({error})") from None
    batches = table.to_batches() if isinstance(table, pa.Table) else [table]
    return _write(schema, map(trim_batch, batches)), extensions


def _write(schema: Any, batches: Iterable[Any]) -> Pieces:
    collector = _Collector()
    with (
        pa.BufferedOutputStream(pa.PythonFile(collector, "w"), _SMALL_WRITE) as sink,
        pa.ipc.new_stream(sink, schema, options=_OPTIONS) as writer,
    ):
        for batch in batches:
            writer.write_batch(batch)
    return Pieces(collector.buffers)


def _nested_types(types: Any) -> Iterator[Any]:
    """Each of `types`, and every type nested inside them."""
    for arrow_type in types:
        yield arrow_type
        if isinstance(arrow_type, pa.BaseExtensionType):
            yield from _nested_types([arrow_type.storage_type])
        elif pa.types.is_dictionary(arrow_type):
            yield from _nested_types([arrow_type.value_type])
        elif arrow_type.num_fields:
            yield from _nested_types(
                arrow_type.field(index).type for index in range(arrow_type.num_fields)
            )


def _extension_names(types: Any) -> list[str]:
    return [
        arrow_type.extension_name
        for arrow_type in types
        if isinstance(arrow_type, pa.BaseExtensionType)
    ]


def _read(state: Any, name: str) -> tuple[Any, list[Any]]:
    stream, extensions = checked_tuple(state, name, None, list)
    if not is_bytes(stream):
        raise damaged(name)
    if int(pa.__version__.partition(".")[0]) < 15:
        # Older versions can unpickle data from a schema, which would run the sender's code.
        raise UnpackError(f"reading a table needs pyarrow 15 or later, not {pa.__version__}")
    reader = pa.ipc.open_stream(pa.py_buffer(stream))
    known = _extension_names(_nested_types(reader.schema.types))
    for extension in extensions:
        if extension not in known:
            raise UnpackError(
                f"the Arrow extension type {quote(extension)} is not registered here: "
                "call pyarrow.register_extension_type"
            )
    batches = list(reader)
    for batch in batches:
        batch.validate(full=True)
    return reader.schema, batches


def _decode_table(state: Any) -> Any:
    schema, batches = _read(state, _TABLE)
    return pa.Table.from_batches(batches, schema)


def _decode_batch(state: Any) -> Any:
    _, batches = _read(state, _BATCH)
    if len(batches) != 1:
        raise damaged(_BATCH)
    return batches[0]


def _only_column(table: Any, cls: Any, name: str) -> Any:
    if not isinstance(table, cls) or table.num_columns != 1:
        raise damaged(name)
    return table.column(0)


def _decode_schema(table: Any) -> Any:
    if type(table) is not pa.Table:
        raise damaged(_SCHEMA)
    return table.schema


_ARRAY_KIND = value_kind(
    _ARRAY,
    lambda array: pa.record_batch([array], [""]),
    lambda batch: _only_column(batch, pa.RecordBatch, _ARRAY),
    feature="library values",
    shared=True,
)
KINDS = {
    pa.Array: _ARRAY_KIND,
    pa.ChunkedArray: value_kind(
        _CHUNKED,
        lambda column: pa.table([column], [""]),
        lambda table: _only_column(table, pa.Table, _CHUNKED),
        feature="library values",
        shared=True,
    ),
    pa.Schema: value_kind(
        _SCHEMA,
        lambda schema: pa.Table.from_batches([], schema),
        _decode_schema,
        feature="library values",
    ),
    pa.Table: value_kind(_TABLE, _encode, _decode_table, feature="more types", shared=True),
    pa.RecordBatch: value_kind(_BATCH, _encode, _decode_batch, feature="more types", shared=True),
}


def kind_of(cls: type) -> Kind | None:
    """pyarrow has an array class for each type, so they are matched by their base class."""
    return _ARRAY_KIND if issubclass(cls, pa.Array) else None
