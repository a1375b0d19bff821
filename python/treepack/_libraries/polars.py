"""polars' frames and series, stored as Arrow tables."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import polars as pl

from treepack._types.kind import damaged, value_kind
from treepack.errors import PackError

_FRAME, _SERIES = "polars.DataFrame", "polars.Series"


@contextlib.contextmanager
def _panics_as_errors() -> Iterator[None]:
    try:
        yield
    except pl.exceptions.PanicException as error:
        raise ValueError(f"polars cannot convert it: {error}") from None


def _encode_frame(frame: Any) -> Any:
    try:
        import pyarrow as pa
    except ImportError:
        raise PackError("packing polars data needs pyarrow: install it") from None
    # For an Object column, polars would export the objects' memory addresses.
    if "Object" in map(str, frame.dtypes):
        raise PackError("a polars column of Python objects has no Arrow form: use .to_list()")
    try:
        with _panics_as_errors():
            table = _to_table(frame)
            # Convert an empty table back, to check that the dtypes survive. It is built by hand
            # because `Schema.empty_table` fails on a nested `Categorical` in older pyarrow.
            empty = [pa.nulls(0, arrow_type) for arrow_type in table.schema.types]
            restored = _decode_frame(pa.Table.from_arrays(empty, schema=table.schema)).schema
    except (pa.ArrowException, pl.exceptions.PolarsError, ValueError) as error:
        raise PackError(f"a polars column has no Arrow form ({error}): cast it") from None
    if restored != frame.schema:
        raise PackError(f"Arrow would turn the columns {frame.schema} into {restored}: cast them")
    return table


def _to_table(frame: Any) -> Any:
    """Convert to Arrow, without leaking the strings of rows that were sliced away.

    For a `Categorical`, polars exports every string that its buffers refer to. Inside a list or a
    struct, those buffers can include rows outside the slice. So such a column is trimmed, and then
    converted again.
    """
    import pyarrow as pa

    from treepack._libraries.arrow.trim import trim_batch

    table = frame.to_arrow()
    for index, dtype in enumerate(frame.dtypes):
        if dtype.is_nested() and _has_categorical(dtype):
            column = table.select([index])
            trimmed = pa.Table.from_batches(map(trim_batch, column.to_batches()), column.schema)
            table = table.set_column(
                index, table.field(index), _decode_frame(trimmed).to_arrow()[0]
            )
    return table


def _has_categorical(dtype: Any) -> bool:
    if isinstance(dtype, pl.Struct):
        return any(_has_categorical(field.dtype) for field in dtype.fields)
    if isinstance(dtype, pl.List | pl.Array):
        return _has_categorical(dtype.inner)
    return isinstance(dtype, pl.Categorical)


def _decode_frame(table: Any) -> Any:
    import pyarrow as pa

    if type(table) is not pa.Table:
        raise damaged(_FRAME)
    with _panics_as_errors():
        frame = pl.from_arrow(table, rechunk=False)
        # polars invents a name for a column whose name is empty.
        if frame.columns != table.column_names:
            frame.columns = table.column_names
    return frame


def _decode_series(table: Any) -> Any:
    if (frame := _decode_frame(table)).width != 1:
        raise damaged(_SERIES)
    return frame.to_series()


KINDS = {
    pl.DataFrame: value_kind(
        _FRAME, _encode_frame, _decode_frame, feature="more types", shared=True
    ),
    pl.Series: value_kind(
        _SERIES,
        lambda series: _encode_frame(series.to_frame()),
        _decode_series,
        feature="more types",
        shared=True,
    ),
}
