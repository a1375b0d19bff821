"""Rows of different lengths on one buffer."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treepack._arrays.library import Library
from treepack._arrays.lookup import named, of_class
from treepack.errors import UnpackError
from treepack.ragged import _arrow, _lightning

__all__ = ["Ragged"]


# A Ragged is deliberately not a `Sequence`: torch and Dask would take it apart row by row, and it
# should stay one leaf of a batch.
class Ragged:
    """Variable-length rows on one buffer: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    `values` is a NumPy, CuPy, torch or JAX array of rank 1 or more, or another `Ragged`, and is
    never copied. `offsets` is n+1 non-decreasing integers on the host. Values outside the offsets
    are trimmed away, so `.offsets` always runs from 0 to `len(.values)`.
    """

    __slots__ = ("__weakref__", "_offsets_are_checked", "_raw_offsets", "_values")

    def __init__(self, values: Any, offsets: ArrayLike) -> None:
        if not isinstance(values, Ragged):
            _library_of(values)
        checked = _checked_offsets(offsets, len(values))
        start, stop = int(checked[0]), int(checked[-1])
        self._values = values if stop - start == len(values) else values[start:stop]
        # An array over `bytes` cannot be made writable again, so the offsets stay valid.
        rebased = checked - start if start else checked
        self._raw_offsets: NDArray[np.int64] = np.frombuffer(rebased.tobytes(), np.int64)
        self._offsets_are_checked = True

    @classmethod
    def _from_valid_offsets(cls, values: Any, offsets: NDArray[np.int64]) -> Ragged:
        """Skip validation, for offsets that the caller has just computed from `values`."""
        self = cls.__new__(cls)
        self._values, self._offsets_are_checked = values, True
        self._raw_offsets = np.frombuffer(offsets.tobytes(), np.int64)
        return self

    def _with_unchecked_offsets(self, offsets: NDArray[np.int64]) -> Ragged:
        """Use offsets straight from a frame, and validate each one only when it is needed."""
        self._raw_offsets, self._offsets_are_checked = offsets, False
        return self

    @property
    def _offsets(self) -> NDArray[np.int64]:
        """All the offsets, validated."""
        if not self._offsets_are_checked:
            whole = self._slice_rows(0, len(self))
            if whole._values is not self._values:
                raise _damaged_offsets()
            self._raw_offsets, self._offsets_are_checked = whole._raw_offsets, True
        return self._raw_offsets

    def _slice_rows(self, start: int, stop: int) -> Ragged:
        try:
            return Ragged(self._values, self._raw_offsets[start : stop + 1])
        except ValueError as error:
            if self._offsets_are_checked:
                raise
            raise _damaged_offsets() from error

    @classmethod
    def from_arrays(cls, arrays: Iterable[Any]) -> Ragged:
        """Copy arrays onto one buffer, as its rows.

        They must agree in library, device, dtype and all axes but the first. Rows that are
        themselves lists of arrays, or `Ragged`, give a nested `Ragged`.
        """
        rows = list(arrays)
        if not rows:
            return cls(np.empty(0), [0])
        if all(isinstance(row, list | tuple | Ragged) for row in rows):
            inner = list(itertools.chain.from_iterable(rows))
            # If every row is empty, only a row that is a `Ragged` can supply the dtype and shape.
            empty = (row for row in rows if isinstance(row, Ragged) and not inner)
            values = next(empty, None)
            values = cls.from_arrays(inner) if values is None else values
        else:
            values = _concatenate(rows)
        return cls(values, np.cumsum([0, *map(len, rows)]))

    @classmethod
    def from_arrow(cls, array: Any) -> Ragged:
        """View an Arrow list array as a `Ragged`.

        Nulls and time zones are refused. Bools, and arrays of several chunks, are copied.
        """
        values: Any
        values, (*inner, outer) = _arrow.to_levels(array)
        for offsets in inner:
            values = Ragged(values, offsets)
        return cls(values, outer)

    @property
    def values(self) -> Any:
        """The buffer: all the rows, concatenated."""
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
        return len(self._raw_offsets) - 1

    @overload
    def __getitem__(self, index: slice) -> Ragged: ...
    @overload
    def __getitem__(self, index: SupportsIndex) -> Any: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        """A row or a slice of rows, as a view. A slice with a step is a copy."""
        # A loop over the rows calls this for each one, so the common case comes first.
        if type(index) is int and index >= 0 and self._offsets_are_checked:
            offset = self._raw_offsets.item
            try:
                return self._values[offset(index) : offset(index + 1)]
            except (IndexError, OverflowError):
                pass  # Reported below.
        if isinstance(index, slice):
            rows = range(len(self))[index]
            if not rows:
                return Ragged(self._values, [0])
            if rows.step == 1:
                return self._slice_rows(rows.start, rows.stop)
            return Ragged.from_arrays(self[row] for row in rows)
        row, count = operator.index(index), len(self)
        if not -count <= row < count:
            raise IndexError(f"row {row} is out of range for a Ragged of {count} rows")
        row %= count
        start, stop = self._raw_offsets.item(row), self._raw_offsets.item(row + 1)
        if not (self._offsets_are_checked or 0 <= start <= stop <= len(self._values)):
            raise _damaged_offsets()
        return self._values[start:stop]

    def _iter_rows(self) -> Iterator[Any]:
        values = self._values
        return (values[start:stop] for start, stop in itertools.pairwise(self._offsets.tolist()))

    # The class has no `__iter__`, so it is not a `collections.abc.Iterable`, and Python iterates it
    # through `__getitem__`. Where `_lightning.py` does not apply, Lightning would otherwise take
    # the length of our first row as the batch size, and log wrong means.
    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[Any]: ...

    else:

        def __getattr__(self, name: str) -> Any:
            # pandas looks for `__iter__` on the instance. Without it, `table["x"] = ragged` would
            # put the whole Ragged in every cell.
            if name == "__iter__":
                return self._iter_rows
            return object.__getattribute__(self, name)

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
            return [row.to_list() for row in self._iter_rows()]
        return list(self._iter_rows())

    def to_padded(
        self, fill: Any = 0, *, length: int | None = None, side: Literal["left", "right"] = "right"
    ) -> tuple[Any, Any]:
        """A dense array padded with `fill`, and a bool mask that is true where a row has a value.

        Rows are padded on `side` to `length`, by default that of the longest. Both results are in
        the library and on the device of `values`. The mask has one axis for the rows and one for
        each ragged level. A longer row, or a `fill` that the dtype cannot hold, is a `ValueError`.
        """
        if side not in ("left", "right"):
            raise ValueError(f"side must be 'left' or 'right', not {side!r}")
        lengths = self.lengths
        longest = int(lengths.max(initial=0))
        length = longest if length is None else operator.index(length)
        if length < longest:
            row = f"row {lengths.argmax()}, which has {longest} values" if longest else "0"
            raise ValueError(f"length is {length}, and must be at least that of {row}")
        positions = np.arange(length)
        present = (positions if side == "right" else positions[::-1]) < lengths[:, None]
        if isinstance(self._values, Ragged):
            padded, mask = self._values.to_padded(fill, side=side)
            pad = _library_of(padded).pad
            return pad(padded, present, fill)[0], pad(mask, present, False)[0]
        return _library_of(self._values).pad(self._values, present, fill)

    def to_nested(self) -> Any:
        """torch's jagged nested tensor, on the same values. Read-only NumPy values are copied."""
        import torch

        values, lengths, torch_library = self._values, self.lengths, named("torch")
        if isinstance(values, Ragged):
            raise ValueError("a nested tensor has one ragged level, and this Ragged has more")
        if isinstance(values, np.ma.MaskedArray):
            raise TypeError("torch has no masked arrays: fill the masked values first")
        if (library := _library_of(values)) is not torch_library:
            host = library.to_numpy(values)
            values = torch.from_dlpack(values) if host is None else torch_library.from_numpy(host)
        # Without these two lengths, torch would synchronize with the device to compute them.
        shortest, longest = (int(lengths.min()), int(lengths.max())) if len(self) else (0, 0)
        offsets = torch.tensor(self._offsets, device=values.device)
        return torch.nested.nested_tensor_from_jagged(
            values, offsets, min_seqlen=shortest, max_seqlen=longest
        )

    def to(self, device: Any, *, non_blocking: bool = False) -> Ragged:
        """The same rows on `device`: "cpu", "cuda" or "cuda:N". Offsets stay on the host.

        Tensors stay tensors, and take any torch device. NumPy values become CuPy, and back.
        """
        # Lightning moves each batch to its device before it looks for the batch's size.
        _lightning.register_batch_type(Ragged)
        values = self._values
        if isinstance(values, Ragged):
            return Ragged(values.to(device, non_blocking=non_blocking), self._offsets)
        return Ragged(_library_of(values).move(values, device, non_blocking), self._offsets)

    def pin_memory(self) -> Ragged:
        """Copy tensor values to pinned memory. Other values stay as they are, as in torch."""
        values = self._values
        pinned = (
            values.pin_memory() if isinstance(values, Ragged) else _library_of(values).pin(values)
        )
        return self if pinned is values else Ragged(pinned, self._offsets)

    def to_arrow(self) -> Any:
        """An Arrow large list array on the same values; trailing axes become fixed-size lists.

        Values that Arrow lays out differently (bools, strings, strided arrays) are copied.
        """
        import pyarrow as pa

        values = self._values
        if isinstance(values, Ragged):
            return pa.LargeListArray.from_arrays(self._offsets, values.to_arrow())
        if (values := _library_of(values).to_numpy(values)) is None:
            raise TypeError('Arrow arrays live on the host: call .to("cpu") first')
        return pa.LargeListArray.from_arrays(self._offsets, _arrow.from_values(values))


def _damaged_offsets() -> UnpackError:
    return UnpackError("the frame is damaged: the offsets of a Ragged are out of order")


def _library_of(array: Any, name: str = "values") -> Library:
    """The library of `array`. Raises if a `Ragged` cannot hold such an array."""
    cls: type = type(array)
    library = of_class(cls)
    if library is None or not library.supports_ragged:
        detail = ", whose library has no support for Ragged" if library else ""
        raise TypeError(f"{name} must be a NumPy, CuPy or torch array, not {cls.__name__}{detail}")
    if array.ndim == 0:
        raise ValueError(f"{name} must have rank 1 or more")
    return library


def _checked_offsets(offsets: ArrayLike, size: int) -> NDArray[np.int64]:
    given = np.asarray(offsets)
    if given.ndim != 1 or given.size == 0:
        raise ValueError(f"offsets must be n+1 integers in one dimension, not shape {given.shape}")
    if given.dtype.kind not in "iu":
        raise TypeError(f"offsets must be integers, not {given.dtype}")
    # Check a private copy: the caller's array may be shared memory that changes under us.
    copied = given.astype(np.int64)
    decreases = copied[1:] < copied[:-1]
    # For a few rows, this is several times faster than `any`.
    if np.count_nonzero(decreases):
        row = int(decreases.argmax())
        raise ValueError(
            f"offsets must not decrease, but row {row} runs from {given[row]} to {given[row + 1]}"
        )
    if copied[0] < 0 or copied[-1] > size:
        raise ValueError(f"offsets run from {given[0]} to {given[-1]}, outside the {size} values")
    return copied


def _concatenate(rows: list[Any]) -> Any:
    first = rows[0]
    signature = _row_signature(first, 0)
    for index, row in enumerate(rows):
        if _row_signature(row, index) != signature:
            raise ValueError(
                "rows must agree in library, device, dtype and trailing shape: "
                f"row 0 is {_describe(first)}, but row {index} is {_describe(row)}"
            )
    return _library_of(first).concatenate(rows)


def _row_signature(row: Any, index: int) -> tuple[Any, ...]:
    """What must be equal for rows to share a buffer. `index` is for the error message."""
    cls: type = type(row)
    library = of_class(cls)
    if library is None or not library.supports_ragged or row.ndim == 0:
        _library_of(row, f"row {index}")
    is_masked = issubclass(cls, np.ma.MaskedArray)
    return library, is_masked, getattr(row, "device", None), row.dtype, row.shape[1:]


def _describe(row: Any) -> str:
    return f"{type(row).__name__} {row.dtype}{list(row.shape)} on {getattr(row, 'device', 'cpu')}"
