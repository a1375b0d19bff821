"""SciPy's sparse arrays and matrices. SciPy's C code trusts every index, so we check them all."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from treepack._types.kind import Kind, checked_tuple, damaged, value_kind
from treepack.errors import PackError

Shape = tuple[int, ...]


class _SparseFormat(NamedTuple):
    # Returns a matrix's values, and a tuple of its index arrays.
    split: Callable[[Any], tuple[Any, tuple[Any, ...]]]
    # Takes the shape, the values and each index array.
    is_valid: Callable[..., bool]
    # Takes the class, and then the same arguments as `is_valid`.
    build: Callable[..., Any]
    # For a format that holds Python objects, the bytes to charge for each value and each row.
    cost: int = 0


def _is_index_array(array: Any) -> bool:
    return type(array) is np.ndarray and array.ndim == 1 and array.dtype in (np.int32, np.int64)


def _are_below(indices: Any, limit: int) -> bool:
    # Viewed as unsigned, a negative index is huge, so one `max` checks both bounds.
    limit = min(limit, np.iinfo(indices.dtype).max + 1)
    return not len(indices) or int(indices.view(f"u{indices.itemsize}").max()) < limit


def _split_compressed(matrix: Any) -> tuple[Any, tuple[Any, ...]]:
    # Return fresh views, so that two matrices never come back sharing an array: SciPy sorts
    # indices in place.
    count = matrix.indptr[-1]
    return matrix.data[:count], (matrix.indices[:count], matrix.indptr[:])


def _is_compressed(major: int, minor: int, data: Any, indices: Any, pointers: Any) -> bool:
    return bool(
        len(pointers) == major + 1
        and indices.dtype == pointers.dtype
        and pointers[0] == 0
        and pointers[-1] == len(indices) == len(data)
        and not (pointers[1:] < pointers[:-1]).any()
        and _are_below(indices, minor)
    )


def _is_csr(shape: Shape, data: Any, *indices: Any) -> bool:
    rows, columns = (1, *shape) if len(shape) == 1 else shape
    return data.ndim == 1 and _is_compressed(rows, columns, data, *indices)


def _is_bsr(shape: Shape, data: Any, *indices: Any) -> bool:
    (rows, columns), (_, height, width) = shape, data.shape
    fits = height and width and not (rows % height or columns % width)
    return bool(fits) and _is_compressed(rows // height, columns // width, data, *indices)


def _build_compressed(cls: Any, shape: Shape, data: Any, indices: Any, pointers: Any) -> Any:
    matrix = cls((data, indices, pointers), shape=shape)
    # Put the stored arrays back. The constructor may have cast the indices to a smaller type, and
    # it copies an array that is a small view of a large buffer.
    if matrix.indices.itemsize <= indices.itemsize:
        matrix.data, matrix.indices, matrix.indptr = data, indices, pointers
    # Even `sum` sorts unsorted indices in place, so a read-only matrix that has them is copied.
    is_read_only = not (matrix.data.flags.writeable and matrix.indices.flags.writeable)
    return matrix.copy() if is_read_only and not matrix.has_canonical_format else matrix


def _split_coo(matrix: Any) -> tuple[Any, tuple[Any, ...]]:
    return matrix.data[:], tuple(axis[:] for axis in matrix.coords)


def _is_coo(shape: Shape, data: Any, *axes: Any) -> bool:
    pairs = zip(axes, shape, strict=True)
    return all(axis.shape == data.shape and _are_below(axis, size) for axis, size in pairs)


def _build_coo(cls: Any, shape: Shape, data: Any, *axes: Any) -> Any:
    matrix = cls((data, axes), shape=shape)
    if all(axis.dtype == axes[0].dtype for axis in axes) and (
        matrix.coords[0].itemsize <= axes[0].itemsize
    ):
        matrix.coords = axes
    return matrix


def _split_dia(matrix: Any) -> tuple[Any, tuple[Any, ...]]:
    """Zero the ends of diagonals that lie outside the matrix, where `resize` leaves old values."""
    data, (rows, columns) = matrix.data[:], matrix.shape
    if data.ndim == 2 and matrix.offsets.shape == data.shape[:1]:
        is_copy = False
        for index, offset in enumerate(matrix.offsets.tolist()):
            start, stop = max(offset, 0), max(min(rows + offset, columns), 0)
            if np.count_nonzero(data[index, :start]) or np.count_nonzero(data[index, stop:]):
                if not is_copy:
                    data, is_copy = data.copy(), True
                data[index, :start] = data[index, stop:] = 0
    return data, (matrix.offsets[:],)


def _is_dia(shape: Shape, data: Any, offsets: Any) -> bool:
    # SciPy adds each offset to a row number in the offsets' own dtype, which must not overflow.
    max_offset = np.iinfo(offsets.dtype).max - max(shape)
    fits = -max_offset <= offsets.min(initial=0) and offsets.max(initial=0) <= max_offset
    return bool(len(shape) == data.ndim == 2 and len(data) == len(offsets) and fits)


def _build_dia(cls: Any, shape: Shape, data: Any, offsets: Any) -> Any:
    matrix = cls((data, offsets), shape=shape)
    if matrix.offsets.itemsize <= offsets.itemsize:
        matrix.offsets = offsets
    return matrix


def _build_editable(cls: Any, shape: Shape, data: Any, *axes: Any) -> Any:
    return cls(sparse.coo_array((data, axes), shape=shape, copy=True))


# DOK and LIL matrices hold Python objects, so they are stored in COO form.
_EDITABLE = _SparseFormat(lambda matrix: _split_coo(matrix.tocoo()), _is_coo, _build_editable, 256)
_FORMATS = {
    "csr": _SparseFormat(_split_compressed, _is_csr, _build_compressed),
    "csc": _SparseFormat(
        _split_compressed, lambda shape, *rest: _is_csr(shape[::-1], *rest), _build_compressed
    ),
    "bsr": _SparseFormat(_split_compressed, _is_bsr, _build_compressed),
    "coo": _SparseFormat(_split_coo, _is_coo, _build_coo),
    "dia": _SparseFormat(_split_dia, _is_dia, _build_dia),
    "dok": _EDITABLE,
    "lil": _EDITABLE,
}


def _kind(cls: type, format_name: str) -> Kind:
    name, spec = f"scipy.sparse.{cls.__name__}", _FORMATS[format_name]

    def is_valid(shape: Any, data: Any, indices: Any) -> bool:
        if not (shape and all(type(size) is int and size >= 0 for size in shape)):
            return False
        if type(data) is not np.ndarray or data.dtype.kind not in "biufc" or not data.ndim:
            return False
        try:
            return all(map(_is_index_array, indices)) and spec.is_valid(shape, data, *indices)
        except (TypeError, ValueError):  # There are too many axes or arrays, or too few.
            return False

    def encode(matrix: Any) -> Any:
        state = tuple(map(int, matrix.shape)), *spec.split(matrix)
        if not is_valid(*state):
            raise PackError(f"this {cls.__name__} has an index that is out of range or of order")
        return state

    def cost(state: Any) -> int:
        shape, data, _ = checked_tuple(state, name, tuple, np.ndarray, tuple)
        row_axis = shape[:1] if format_name == "lil" else [0]
        rows = math.prod(size for size in row_axis if type(size) is int)
        return spec.cost * (int(data.size) + max(rows, 0))

    def decode(state: Any) -> Any:
        shape, data, indices = state
        if not is_valid(*state):
            raise damaged(name)
        return spec.build(cls, shape, data, *indices)

    return value_kind(name, encode, decode, feature="more types", shared=True, cost=cost)


KINDS = {
    cls: _kind(cls, format_name)
    for format_name in _FORMATS
    for cls in (getattr(sparse, f"{format_name}_array"), getattr(sparse, f"{format_name}_matrix"))
}
