"""Rows of different lengths on one buffer."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any, SupportsIndex, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treepack.errors import UnpackError
from treepack.ragged import _arrow, _padding

__all__ = ["Ragged"]


# Not a `Sequence`: torch and Dask take sequences apart item by item, and this is one leaf.
class Ragged:
    """Rows of like arrays on one buffer: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    `values` is a NumPy, CuPy or torch array of rank 1 or more, or another `Ragged`, and is never
    copied. `offsets` is n+1 non-decreasing integers on the host. Values outside the offsets are
    trimmed away, so `.offsets` always runs from 0 to `len(.values)`.
    """

    __slots__ = ("__weakref__", "_is_checked", "_stored", "_values")

    def __init__(self, values: Any, offsets: ArrayLike) -> None:
        _check_row(values, "values")
        checked = _checked_offsets(offsets, len(values))
        start, stop = int(checked[0]), int(checked[-1])
        self._values = values if stop - start == len(values) else values[start:stop]
        # An array over `bytes` cannot be made writable again, so the checks above hold for good.
        rebased = checked - start if start else checked
        self._stored: NDArray[np.int64] = np.frombuffer(rebased.tobytes(), np.int64)
        self._is_checked = True

    def _with_unchecked(self, offsets: NDArray[np.int64]) -> Ragged:
        """Take the offsets in a frame, each of which is checked when it is first needed."""
        self._stored, self._is_checked = offsets, False
        return self

    @property
    def _offsets(self) -> NDArray[np.int64]:
        if not self._is_checked:
            whole = self._rows(0, len(self))
            if whole._values is not self._values:
                raise _damaged()
            self._stored, self._is_checked = whole._stored, True
        return self._stored

    def _rows(self, start: int, stop: int) -> Ragged:
        try:
            return Ragged(self._values, self._stored[start : stop + 1])
        except ValueError as error:
            if self._is_checked:
                raise
            raise _damaged() from error

    @classmethod
    def from_arrays(cls, arrays: Iterable[Any]) -> Ragged:
        """Copy like arrays onto one buffer. Rows that are lists of arrays, or `Ragged`, nest."""
        rows = list(arrays)
        if not rows:
            return cls(np.empty(0), [0])
        if all(isinstance(row, list | tuple | Ragged) for row in rows):
            inner = list(itertools.chain.from_iterable(rows))
            # With no inner row, only a `Ragged` still knows their dtype and shape.
            empty = (row for row in rows if isinstance(row, Ragged) and not inner)
            values = next(empty, None)
            values = cls.from_arrays(inner) if values is None else values
        else:
            values = _concatenate(rows)
        return cls(values, np.cumsum([0, *map(len, rows)]))

    @classmethod
    def from_arrow(cls, array: Any) -> Ragged:
        """View an Arrow list array. Nulls are refused; bools and several chunks are copied."""
        values: Any
        values, (*inner, outer) = _arrow.to_levels(array)
        for offsets in inner:
            values = Ragged(values, offsets)
        return cls(values, outer)

    @property
    def values(self) -> Any:
        """Every row, end to end."""
        return self._values

    @property
    def offsets(self) -> NDArray[np.int64]:
        """Where each row starts, and where the last one ends. Read-only."""
        return self._offsets.view()

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The length of each row."""
        return self._offsets[1:] - self._offsets[:-1]

    def __len__(self) -> int:
        return len(self._stored) - 1

    @overload
    def __getitem__(self, index: slice) -> Ragged: ...
    @overload
    def __getitem__(self, index: SupportsIndex) -> Any: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        """A row or a run of rows, as a view. A slice with a step is a copy."""
        if isinstance(index, slice):
            rows = range(len(self))[index]
            if not rows:
                return Ragged(self._values, [0])
            if rows.step == 1:
                return self._rows(rows.start, rows.stop)
            return Ragged.from_arrays(self[row] for row in rows)
        row, count = operator.index(index), len(self)
        if not -count <= row < count:
            raise IndexError(f"row {row} is out of range for a Ragged of {count} rows")
        row %= count
        start, stop = self._stored.item(row), self._stored.item(row + 1)
        if not (self._is_checked or 0 <= start <= stop <= len(self._values)):
            raise _damaged()
        return self._values[start:stop]

    def __iter__(self) -> Iterator[Any]:
        values = self._values
        return (values[start:stop] for start, stop in itertools.pairwise(self._offsets.tolist()))

    def __reduce__(self) -> tuple[type[Ragged], tuple[Any, NDArray[np.int64]]]:
        return type(self), (self._values, self.offsets)

    def __repr__(self) -> str:
        values = self._values
        if not isinstance(values, Ragged):
            values = f"{values.dtype}{list(values.shape)}"
        return f"Ragged({len(self)} rows of {values})"

    def to_list(self) -> list[Any]:
        """The rows as a list of views; nested rows as lists of lists."""
        if isinstance(self._values, Ragged):
            return [row.to_list() for row in self]
        return list(self)

    def to_padded(self, fill: Any = 0) -> tuple[Any, Any]:
        """A dense array padded with `fill`, and a bool mask that is true where a row has a value.

        Both are in the library and on the device of `values`. The mask has one axis for the rows
        and one for each ragged level. A `fill` that the dtype cannot hold is a `ValueError`.
        """
        lengths = self.lengths
        present = np.arange(lengths.max(initial=0)) < lengths[:, None]
        if isinstance(self._values, Ragged):
            padded, mask = self._values.to_padded(fill)
            return _scatter(padded, present, fill)[0], _scatter(mask, present, False)[0]
        return _scatter(self._values, present, fill)

    def to(self, device: Any, *, non_blocking: bool = False) -> Ragged:
        """The same rows on `device`: "cpu", "cuda" or "cuda:N". Offsets stay on the host.

        Tensors stay tensors, and take any torch device. NumPy values become CuPy, and back.
        """
        values = self._values
        if isinstance(values, Ragged) or _is_tensor(values):
            return Ragged(values.to(device, non_blocking=non_blocking), self._offsets)
        return Ragged(_move_array(values, str(device)), self._offsets)

    def pin_memory(self) -> Ragged:
        """Tensors in pinned memory. Other values are left alone, as torch's loader leaves them."""
        values = self._values
        if isinstance(values, Ragged) or _is_tensor(values):
            return Ragged(values.pin_memory(), self._offsets)
        return self

    def to_arrow(self) -> Any:
        """An Arrow large list array on the same values; trailing axes become fixed-size lists.

        Values that Arrow lays out differently (bools, strings, strided arrays) are copied.
        """
        import pyarrow as pa

        values = self._values
        inner = (
            values.to_arrow()
            if isinstance(values, Ragged)
            else _arrow.from_values(_on_host(values))
        )
        return pa.LargeListArray.from_arrays(self._offsets, inner)


def _damaged() -> UnpackError:
    return UnpackError("the frame is damaged: the offsets of a Ragged are out of order")


def _library(array: object) -> ModuleType | None:
    """The module that owns `array`, found without importing anything."""
    if isinstance(array, np.ndarray):
        return np.ma if isinstance(array, np.ma.MaskedArray) else np
    for name, kind in ("torch", "Tensor"), ("cupy", "ndarray"):
        module = sys.modules.get(name)
        if isinstance(array, getattr(module, kind, ())):
            return module
    return None


def _is_tensor(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def _check_row(array: Any, name: str) -> None:
    if isinstance(array, Ragged):
        return
    if _library(array) is None:
        raise TypeError(f"{name} must be a NumPy, CuPy or torch array, not {type(array).__name__}")
    if array.ndim == 0:
        raise ValueError(f"{name} must have rank 1 or more")


def _checked_offsets(offsets: ArrayLike, size: int) -> NDArray[np.int64]:
    given = np.asarray(offsets)
    if given.ndim != 1 or given.size == 0:
        raise ValueError(f"offsets must be n+1 integers in one dimension, not shape {given.shape}")
    if given.dtype.kind not in "iu":
        raise TypeError(f"offsets must be integers, not {given.dtype}")
    # Check a private copy: the caller's array may be shared memory that changes under us.
    own = given.astype(np.int64)
    falls = own[1:] < own[:-1]
    if falls.any():
        row = int(falls.argmax())
        raise ValueError(
            f"offsets must not decrease, but row {row} runs from {given[row]} to {given[row + 1]}"
        )
    if own[0] < 0 or own[-1] > size:
        raise ValueError(f"offsets run from {given[0]} to {given[-1]}, outside the {size} values")
    return own


def _concatenate(rows: list[Any]) -> Any:
    first = rows[0]
    likeness = _likeness(first, 0)
    for index, row in enumerate(rows):
        if _likeness(row, index) != likeness:
            raise ValueError(
                "rows must agree in library, device, dtype and trailing shape: "
                f"row 0 is {_describe(first)}, but row {index} is {_describe(row)}"
            )
    library = likeness[0]
    if library is np:
        # Without `dtype`, NumPy would change byte order and drop structure padding.
        return np.concatenate(rows, dtype=first.dtype)
    return library.concatenate(rows)


def _likeness(row: Any, index: int) -> tuple[Any, ...]:
    library = _library(row)
    if library is None:
        raise TypeError(
            f"row {index} must be a NumPy, CuPy or torch array, not {type(row).__name__}"
        )
    if row.ndim == 0:
        raise ValueError(f"row {index} must have rank 1 or more")
    return library, getattr(row, "device", None), row.dtype, row.shape[1:]


def _describe(row: Any) -> str:
    return f"{type(row).__name__} {row.dtype}{list(row.shape)} on {getattr(row, 'device', 'cpu')}"


def _scatter(values: Any, present: NDArray[np.bool_], fill: Any) -> tuple[Any, Any]:
    """Lay `values` out where `present` is true. Also returns `present`, moved beside them."""
    library: Any = _library(values)
    if isinstance(values, np.ndarray):
        return _padding.scatter_array(values, present, fill), present
    if _is_tensor(values):
        mask = library.from_numpy(present).to(values.device)
        return _padding.scatter_tensor(library, values, mask, fill), mask
    item = _padding.as_item(fill, values.dtype)
    with values.device:
        mask = library.asarray(present)
        padded = library.full((*present.shape, *values.shape[1:]), item[()], values.dtype)
        padded[mask] = values
    return padded, mask


def _move_array(values: Any, device: str) -> Any:
    if device == "cpu":
        return values if isinstance(values, np.ndarray) else values.get()
    kind, colon, ordinal = device.partition(":")
    if kind != "cuda" or (colon and not ordinal.isdecimal()):
        raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", not {device!r}')
    if isinstance(values, np.ma.MaskedArray):
        raise TypeError("CuPy has no masked arrays: fill the masked values first")
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            "moving NumPy values to a GPU needs CuPy: install treepack's cuda12 or cuda13 extra"
        ) from error
    with cupy.cuda.Device(int(ordinal) if colon else None):
        return cupy.asarray(values)


def _on_host(values: Any) -> NDArray[Any]:
    if _is_tensor(values) and values.device.type == "cpu":
        try:
            values = values.numpy(force=True)
        except TypeError:
            raise TypeError(f"Arrow cannot hold values of dtype {values.dtype}") from None
    if not isinstance(values, np.ndarray):
        raise TypeError('Arrow arrays live on the host: call .to("cpu") first')
    return values
