"""Collates samples as torch does, and on request also rows of different lengths."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from treepack.ragged import Ragged
from treepack.torch import _private
from treepack.torch._layout import Layout
from treepack.torch._samples import (
    NUMPY_ARRAY_TYPES,
    TENSOR_DTYPES,
    copy_to_tensors,
    in_container_of,
)
from treepack.torch._stacking import UnevenError, collate_dense

_ANY_ARRAY = torch.Tensor, np.ndarray
_NUMBERS = (int, float, np.number, np.bool_)
_NUMBER_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64}


def collate_samples(samples: Sequence[Any], layout: Layout) -> Any:
    """Collate `samples` into a batch."""
    if _private.COLLATE_HANDLERS is None and not (layout.ragged or layout.named):
        # We cannot see whether the user has added handlers, so only torch can apply them.
        return default_collate(samples)
    if layout.ragged and all(map(_is_list_of_fields, samples)) and len(set(map(len, samples))) == 1:
        batch = _transpose(samples, layout)
    else:
        try:
            batch = collate_field(samples, layout)
        except UnevenError as error:
            # torch raises a RuntimeError for this too.
            raise RuntimeError(error.explain()) from None
    layout.check_all_found()
    return batch


def _is_list_of_fields(sample: Any) -> bool:
    """Whether `sample` is a list of fields, such as `[image, label]`, rather than one row."""
    if type(sample) is not list:
        return False
    classes = set(map(type, sample))
    if len(classes) == 1:
        return issubclass(classes.pop(), _ANY_ARRAY)
    return not all(issubclass(cls, _NUMBERS) for cls in classes)


def collate_field(samples: Sequence[Any], layout: Layout) -> Any:
    """Collate one field into a tensor, a `Ragged`, a container of those, or a list."""
    if not layout.ragged:
        return collate_dense(samples, layout, collate_field)
    field = _collate_ragged(samples, layout)
    if layout.fill is None:
        return field
    if type(field) is Ragged:
        try:
            return _padded(field, layout)
        except (TypeError, ValueError, OverflowError) as error:
            names = "".join(f" {name!r}" for name in layout.selected_by)
            raise ValueError(f"the field{names} cannot be padded: {error}") from None
    if layout.selected_by and type(field) in (list, tuple) and type(samples[0]) is not tuple:
        raise ValueError(
            f"the field {layout.selected_by[0]!r} cannot be padded: its samples must be arrays "
            "that differ only in their first axis, or lists of numbers"
        )
    return field


def _padded(field: Ragged, layout: Layout) -> Any:
    lengths = field.lengths
    if (lengths != lengths[0]).any():
        return field.to_padded(layout.fill)[0]
    if layout.selected_by:
        # No padding is needed, but check the fill value now, so that a bad one fails on the first
        # batch and not on the first uneven batch.
        field[:0].to_padded(layout.fill)
    return field.values.unflatten(0, (len(field), int(lengths[0])))


def _collate_ragged(samples: Sequence[Any], layout: Layout) -> Any:
    """Collate a field whose rows may differ in length. What cannot be combined stays a list."""
    classes = set(map(type, samples))

    def all_are(base: Any) -> bool:
        return all(issubclass(cls, base) for cls in classes)

    if _private.has_custom_handler(samples[0]):
        return default_collate(samples)
    if classes <= NUMPY_ARRAY_TYPES:
        return _collate_arrays(samples)
    if classes == {torch.Tensor}:
        return _collate_tensors(list(samples))
    if all_are(_ANY_ARRAY):
        return _collate_as_tensors(samples)
    if all_are(_NUMBERS):
        return default_collate(samples)
    if all_are((str, bytes)):
        return samples
    if all_are(Mapping):
        return _collate_mappings(samples, layout)
    if all_are(Sequence) and not any(issubclass(cls, str | bytes) for cls in classes):
        return _collate_sequences(samples, layout)
    if all_are((torch.Tensor, np.ndarray, list, tuple)):
        return _collate_mixed_rows(samples)
    return _as_list(samples)


def _collate_arrays(arrays: Sequence[Any]) -> Any:
    """Concatenate in NumPy where possible, which avoids creating a tensor for each sample."""
    first = arrays[0]
    if len({array.dtype for array in arrays}) > 1 or first.dtype.char not in TENSOR_DTYPES:
        return _collate_as_tensors(arrays)
    shapes = {array.shape for array in arrays}
    if shapes == {()}:
        return torch.from_numpy(np.array(arrays, first.dtype.newbyteorder("=")))
    if _differ_only_in_length(shapes):
        values = np.concatenate(arrays, dtype=first.dtype.newbyteorder("="))
        return _ragged(torch.from_numpy(values), map(len, arrays))
    return _collate_mixed_rows(arrays)


def _collate_as_tensors(samples: Sequence[Any]) -> Any:
    tensors = _as_list(samples)
    if not all(isinstance(item, torch.Tensor) for item in tensors):
        return tensors
    return _collate_tensors(tensors)


def _collate_tensors(tensors: list[Any]) -> Any:
    shapes = [tensor.shape for tensor in tensors]
    distinct = set(shapes)
    if distinct == {()}:
        # In a worker, `default_collate` would allocate a shared-memory file for the result.
        return torch.stack(tensors)
    if _differ_only_in_length(distinct) and len({tensor.dtype for tensor in tensors}) == 1:
        return _ragged(torch.cat(tensors), (shape[0] for shape in shapes))
    return _collate_mixed_rows(tensors)


def _collate_mixed_rows(samples: Sequence[Any]) -> Any:
    """Collate arrays of several dtypes, or a mix of arrays and lists.

    Empty rows do not count when the dtype and the trailing shape are chosen.
    """
    rows = [_row_as_tensor(sample) for sample in samples]
    if all(isinstance(row, torch.Tensor) and row.ndim for row in rows):
        arrays = [
            row
            for row, sample in zip(rows, samples, strict=True)
            if not isinstance(sample, Sequence)
        ]
        informative = [row for row in rows if len(row)] or [max(arrays, key=torch.Tensor.dim)]
        shapes = {row.shape for row in informative}
        if _differ_only_in_length(shapes) and (dtype := _common_dtype(informative)):
            return _ragged(torch.cat([row.to(dtype) for row in informative]), map(len, rows))
    return _as_list(samples)


def _row_as_tensor(sample: Any) -> Any:
    if not isinstance(sample, list | tuple):
        return copy_to_tensors(sample)
    values = _exact_array(sample)
    return sample if values is None else torch.from_numpy(values)


def _common_dtype(tensors: list[Any]) -> Any:
    """A dtype that holds every value of `tensors` exactly, or None if there is none."""
    dtypes = {tensor.dtype for tensor in tensors}
    try:
        common = functools.reduce(torch.promote_types, dtypes)
    except RuntimeError:
        return None
    for dtype in common, torch.float64 if common.is_floating_point else common:
        if all(
            tensor.is_floating_point() or torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)
            for tensor in tensors
        ):
            return dtype
    return None


def _differ_only_in_length(shapes: set[tuple[int, ...]]) -> bool:
    return () not in shapes and len({shape[1:] for shape in shapes}) == 1


def _ragged(values: Any, lengths: Any) -> Ragged:
    return Ragged(values, list(itertools.accumulate(lengths, initial=0)))


def _collate_mappings(samples: Sequence[Any], layout: Layout) -> Any:
    first = samples[0]
    keys = first.keys()
    if any(sample.keys() != keys for sample in samples):
        return _as_list(samples)
    fields = {
        key: collate_field([sample[key] for sample in samples], layout.for_field(key))
        for key in keys
    }
    return in_container_of(first, fields)


def _collate_sequences(samples: Sequence[Any], layout: Layout) -> Any:
    same_length = len(set(map(len, samples))) == 1
    # Only tuples count as fixed fields. Lists are always rows, so that the result's type does not
    # depend on whether their lengths happen to be equal.
    are_fields = same_length and all(isinstance(sample, tuple) for sample in samples)
    # The exception: in a field that the user named, a plain tuple of numbers is a row.
    if are_fields and not (layout.selected_by and type(samples[0]) is tuple):
        return _transpose(samples, layout)
    values = _exact_array(list(itertools.chain.from_iterable(samples)))
    if values is None:
        return _transpose(samples, layout) if are_fields else _as_list(samples)
    return _ragged(torch.from_numpy(values), map(len, samples))


def _transpose(samples: Sequence[Any], layout: Layout) -> Any:
    """Collate each position of the samples as a field of its own."""
    names = getattr(samples[0], "_fields", ())
    fields = [
        collate_field(field, layout.for_field(*names[index : index + 1], index))
        for index, field in enumerate(zip(*samples, strict=True))
    ]
    return in_container_of(samples[0], fields)


def _exact_array(numbers: Sequence[Any]) -> Any:
    """`numbers` as an array, or None unless they are numbers that one dtype holds exactly."""
    classes = set(map(type, numbers)) or {int}
    if len(classes) == 1 and classes <= _NUMBER_DTYPES.keys():
        dtypes: list[Any] = [_NUMBER_DTYPES[next(iter(classes))]]
    elif all(issubclass(cls, _NUMBERS) for cls in classes):
        dtypes = [np.result_type(*(_NUMBER_DTYPES.get(cls, cls) for cls in classes))]
    else:
        return None
    if classes <= {int, bool} and min(numbers, default=0) >= 0:
        dtypes.append(np.uint64)
    for dtype in dtypes:
        with contextlib.suppress(OverflowError):
            if np.dtype(dtype).char in TENSOR_DTYPES:
                values = np.array(numbers, dtype)
                return values if len(classes) == 1 or _keeps_ints_exact(values, numbers) else None
    return None


def _keeps_ints_exact(values: Any, numbers: Sequence[Any]) -> bool:
    pairs = zip(values.tolist(), numbers, strict=True)
    return all(
        stored == int(given) for stored, given in pairs if isinstance(given, int | np.integer)
    )


def _as_list(samples: Sequence[Any]) -> list[Any]:
    return list(map(copy_to_tensors, samples))
