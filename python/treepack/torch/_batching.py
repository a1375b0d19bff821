"""Collation as torch does it, extended on request to rows whose lengths differ."""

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
from treepack.torch._layout import Layout
from treepack.torch._samples import ARRAYS, TENSOR_DTYPES, copy_to_tensors, in_container_of
from treepack.torch._stacking import UnevenError, collate_dense, has_own_handler

_ANY_ARRAY = torch.Tensor, np.ndarray
_NUMBERS = (int, float, np.number, np.bool_)
_NUMBER_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64}


def collate_samples(samples: Sequence[Any], layout: Layout) -> Any:
    """A batch. A sample that is a list, such as `[image, label]`, may be its fields."""
    if layout.ragged and all(map(_lists_fields, samples)) and len(set(map(len, samples))) == 1:
        batch = _transpose(samples, layout)
    else:
        try:
            batch = collate_field(samples, layout)
        except UnevenError as error:
            # Of the class that torch raises.
            raise RuntimeError(error.explain()) from None
    layout.check_all_met()
    return batch


def _lists_fields(sample: Any) -> bool:
    if type(sample) is not list:
        return False
    kinds = set(map(type, sample))
    if len(kinds) == 1:
        return issubclass(kinds.pop(), _ANY_ARRAY)
    return not all(issubclass(kind, _NUMBERS) for kind in kinds)


def collate_field(samples: Sequence[Any], layout: Layout) -> Any:
    """One field of every sample as a tensor, a `Ragged`, a container of those, or a list."""
    if not layout.ragged:
        return collate_dense(samples, layout, collate_field)
    field = _collate(samples, layout)
    if layout.fill is None:
        return field
    if type(field) is Ragged:
        try:
            return _padded(field, layout)
        except (TypeError, ValueError, OverflowError) as error:
            names = "".join(f" {name!r}" for name in layout.asked_by)
            raise ValueError(f"the field{names} cannot be padded: {error}") from None
    if layout.asked_by and type(field) in (list, tuple) and type(samples[0]) is not tuple:
        raise ValueError(
            f"the field {layout.asked_by[0]!r} cannot be padded: its samples must be arrays that "
            "differ only in their first axis, or lists of numbers"
        )
    return field


def _padded(field: Ragged, layout: Layout) -> Any:
    lengths = field.lengths
    if (lengths != lengths[0]).any():
        return field.to_padded(layout.fill)[0]
    if layout.asked_by:
        # Its own fill must not wait for the first uneven batch to be refused.
        field[:0].to_padded(layout.fill)
    return field.values.unflatten(0, (len(field), int(lengths[0])))


def _collate(samples: Sequence[Any], layout: Layout) -> Any:
    kinds = set(map(type, samples))

    def all_are(kind: Any) -> bool:
        return all(issubclass(each, kind) for each in kinds)

    if has_own_handler(samples[0]):
        return default_collate(samples)
    if kinds <= ARRAYS:
        return _collate_arrays(samples)
    if kinds == {torch.Tensor}:
        return _collate_tensors(list(samples))
    if all_are(_ANY_ARRAY):
        return _collate_as_tensors(samples)
    if all_are(_NUMBERS):
        return default_collate(samples)
    if all_are((str, bytes)):
        return samples
    if all_are(Mapping):
        return _collate_mappings(samples, layout)
    if all_are(Sequence) and not any(issubclass(each, str | bytes) for each in kinds):
        return _collate_sequences(samples, layout)
    if all_are((torch.Tensor, np.ndarray, list, tuple)):
        return _collate_rows(samples)
    return _as_list(samples)


def _collate_arrays(arrays: Sequence[Any]) -> Any:
    """Joined by NumPy, which saves making a tensor of each sample."""
    first = arrays[0]
    if len({array.dtype for array in arrays}) > 1 or first.dtype.char not in TENSOR_DTYPES:
        return _collate_as_tensors(arrays)
    shapes = {array.shape for array in arrays}
    if shapes == {()}:
        return torch.from_numpy(np.array(arrays, first.dtype.newbyteorder("=")))
    if _like_rows(shapes):
        values = np.concatenate(arrays, dtype=first.dtype.newbyteorder("="))
        return _ragged(torch.from_numpy(values), map(len, arrays))
    return _collate_rows(arrays)


def _collate_as_tensors(samples: Sequence[Any]) -> Any:
    tensors = _as_list(samples)
    if not all(isinstance(each, torch.Tensor) for each in tensors):
        return tensors
    return _collate_tensors(tensors)


def _collate_tensors(tensors: list[Any]) -> Any:
    shapes = [tensor.shape for tensor in tensors]
    distinct = set(shapes)
    if distinct == {()}:
        # Not `default_collate`, which in a worker makes a new shared-memory file for the result.
        return torch.stack(tensors)
    if _like_rows(distinct) and len({tensor.dtype for tensor in tensors}) == 1:
        return _ragged(torch.cat(tensors), (shape[0] for shape in shapes))
    return _collate_rows(tensors)


def _collate_rows(samples: Sequence[Any]) -> Any:
    """Arrays of several dtypes, or beside lists. An empty row says nothing of dtype or shape."""
    rows = [_row(sample) for sample in samples]
    if all(isinstance(row, torch.Tensor) and row.ndim for row in rows):
        arrays = [
            row for row, it in zip(rows, samples, strict=True) if not isinstance(it, Sequence)
        ]
        telling = [row for row in rows if len(row)] or [max(arrays, key=torch.Tensor.dim)]
        if _like_rows({row.shape for row in telling}) and (dtype := _common_dtype(telling)):
            return _ragged(torch.cat([row.to(dtype) for row in telling]), map(len, rows))
    return _as_list(samples)


def _row(sample: Any) -> Any:
    if not isinstance(sample, list | tuple):
        return copy_to_tensors(sample)
    values = _numbers(sample)
    return sample if values is None else torch.from_numpy(values)


def _common_dtype(tensors: list[Any]) -> Any:
    """One that holds every value, if there is one."""
    dtypes = {tensor.dtype for tensor in tensors}
    try:
        common = functools.reduce(torch.promote_types, dtypes)
    except RuntimeError:
        return None
    for dtype in common, torch.float64 if common.is_floating_point else common:
        if all(
            it.is_floating_point() or torch.equal(it.to(dtype).to(it.dtype), it) for it in tensors
        ):
            return dtype
    return None


def _like_rows(shapes: set[tuple[int, ...]]) -> bool:
    return () not in shapes and len({shape[1:] for shape in shapes}) == 1


def _ragged(values: Any, lengths: Any) -> Ragged:
    return Ragged(values, list(itertools.accumulate(lengths, initial=0)))


def _collate_mappings(samples: Sequence[Any], layout: Layout) -> Any:
    first = samples[0]
    keys = first.keys()
    if any(sample.keys() != keys for sample in samples):
        return _as_list(samples)
    fields = {
        key: collate_field([sample[key] for sample in samples], layout.of_field(key))
        for key in keys
    }
    return in_container_of(first, fields)


def _collate_sequences(samples: Sequence[Any], layout: Layout) -> Any:
    even = len(set(map(len, samples))) == 1
    # Only a tuple is taken for fields, so that equal lengths change nothing.
    are_fields = even and all(isinstance(sample, tuple) for sample in samples)
    # A plain tuple of numbers is a row, though, in a field that was named.
    if are_fields and not (layout.asked_by and type(samples[0]) is tuple):
        return _transpose(samples, layout)
    values = _numbers(list(itertools.chain.from_iterable(samples)))
    if values is None:
        return _transpose(samples, layout) if are_fields else _as_list(samples)
    return _ragged(torch.from_numpy(values), map(len, samples))


def _transpose(samples: Sequence[Any], layout: Layout) -> Any:
    names = getattr(samples[0], "_fields", ())
    fields = [
        collate_field(field, layout.of_field(*names[at : at + 1], at))
        for at, field in enumerate(zip(*samples, strict=True))
    ]
    return in_container_of(samples[0], fields)


def _numbers(numbers: Sequence[Any]) -> Any:
    """The numbers as an array, if one dtype holds them exactly."""
    kinds = set(map(type, numbers)) or {int}
    if len(kinds) == 1 and kinds <= _NUMBER_DTYPES.keys():
        dtypes: list[Any] = [_NUMBER_DTYPES[next(iter(kinds))]]
    elif all(issubclass(kind, _NUMBERS) for kind in kinds):
        dtypes = [np.result_type(*(_NUMBER_DTYPES.get(kind, kind) for kind in kinds))]
    else:
        return None
    if kinds <= {int, bool} and min(numbers, default=0) >= 0:
        dtypes.append(np.uint64)
    for dtype in dtypes:
        with contextlib.suppress(OverflowError):
            if np.dtype(dtype).char in TENSOR_DTYPES:
                values = np.array(numbers, dtype)
                return values if len(kinds) == 1 or _holds_ints(values, numbers) else None
    return None


def _holds_ints(values: Any, numbers: Sequence[Any]) -> bool:
    pairs = zip(values.tolist(), numbers, strict=True)
    return all(held == int(given) for held, given in pairs if isinstance(given, int | np.integer))


def _as_list(samples: Sequence[Any]) -> list[Any]:
    return list(map(copy_to_tensors, samples))
