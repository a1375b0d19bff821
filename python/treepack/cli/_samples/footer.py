"""Patching a copy of a Parquet file's footer, so that pyarrow returns the values as stored.

pyarrow makes two conversions that no option turns off:

- It reads INT96 timestamps into 64 bits. Nanoseconds then wrap outside the years 1677 to 2262, and
  microseconds drop digits and misread times before 1970 that pyarrow 21 wrote. So those columns
  are declared to be 12 plain bytes.
- It restores the writer's Arrow types. A categorical then brings all its categories with every
  batch, and older versions fail on some nested types. So the stored schema is hidden.
"""

from __future__ import annotations

import base64
import io
import re
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from treepack.errors import UnpackError

_MAGIC = b"PAR1"
_SCHEMA_KEY = b"ARROW:schema"
# The start of a column's SchemaElement in Thrift's compact protocol: the type INT96, an optional
# length, the repetition, and the tag of the name.
_INT96 = rb"\x15\x06(?:\x25|\x15[\x80-\xff]*[\x00-\x7f]\x15)([\x00\x02\x04])\x18"
# The same with the type FIXED_LEN_BYTE_ARRAY and the length 12.
_TWELVE_BYTES = b"\x15\x0e\x15\x18\x15\\1\x18"


def declared_schema(file: Any) -> Any:
    """The Arrow schema that the writer stored, or else the one inferred from Parquet's types."""
    if stored := (file.metadata.metadata or {}).get(_SCHEMA_KEY):
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored)))
    return file.schema_arrow


def patched_metadata(source: IO[bytes], metadata: Any) -> Any:
    """A patched copy of `metadata`, which pyarrow read from the footer of `source`."""
    # The file ends with the footer, its length in four bytes, and the magic bytes.
    end = source.seek(-4 - len(_MAGIC), io.SEEK_END)
    size = int.from_bytes(source.read(4), "little")
    source.seek(end - size)
    footer = source.read(size)
    # The schema comes first in the footer. Replacing only one match for each INT96 column leaves
    # alone any bytes that happen to match later, in the statistics.
    if count := sum(column.physical_type == "INT96" for column in metadata.schema):
        footer = re.sub(_INT96, _TWELVE_BYTES, footer, count=count)
    # Hide the stored Arrow schema by changing the case of its key.
    key = bytes([len(_SCHEMA_KEY)]) + _SCHEMA_KEY
    footer = footer.replace(key, key.lower())
    content = _MAGIC + footer + len(footer).to_bytes(4, "little") + _MAGIC
    changed = pq.read_metadata(pa.BufferReader(content))
    for old, new in zip(metadata.schema, changed.schema, strict=True):
        if new.physical_type == "INT96" or new.path != old.path:
            raise UnpackError(f"the column {old.path!r} cannot be read exactly")
    return changed
