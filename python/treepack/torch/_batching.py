"""Collation as torch does it, extended to samples whose shapes differ."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from treepack.ragged import Ragged
from treepack.torch._layout import Layout

_NUMBERS = (int, float, np.number, np.bool_)
_NUMBER_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64}
_ARRAYS = frozenset({np.ndarray, np.memmap})
# The NumPy dtypes that torch has, by character: all numbers but the long doubles.
_TENSOR_DTYPES = "?bBhHiIlLqQefdFD"
_TORCH_HANDLERS = default_collate.__module__


def collate_samples(samples: Sequence[Any], layout: Layout) -> Any:
    """A batch. A sample that is a list, such as `[image, label]`, may be its fields."""
    if layout.ragged and all(map(_lists_fields, samples)) and len(set(map(len, samples))) == 1:
        batch = _transpose(samples, layout)
    else:
        batch = collate_field(samples, layout)
    layout.check_all_met()
    return batch


def _lists_fields(sample: Any) -> bool:
    if type(sample) is not list or all(isinstance(item, _NUMBERS) for item in sample):
        return False
    kinds = set(map(type, sample))
    return len(kinds) > 1 or issubclass(kinds.pop(), np.ndarray | torch.Tensor)


def collate_field(samples: Sequence[Any], layout: Layout) -> Any:
    """One field of every sample as a tensor, a `Ragged`, a container of those, or a list."""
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
    kinds, ragged = set(map(type, samples)), layout.ragged

    def all_are(kind: Any) -> bool:
        return all(issubclass(each, kind) for each in kinds)

    if _has_own_handler(samples[0]):
        return default_collate(samples)
    if kinds <= _ARRAYS:
        return _collate_arrays(samples, ragged)
    if all_are((torch.Tensor, np.ndarray)):
        return _collate_tensors(samples, ragged)
    if all_are(_NUMBERS):
        return default_collate(samples)
    if all_are((str, bytes)):
        return samples
    if all_are(Mapping):
        return _collate_mappings(samples, layout)
    if all_are(Sequence) and not any(issubclass(each, str | bytes) for each in kinds):
        return _collate_sequences(samples, layout)
    if ragged and all_are((torch.Tensor, np.ndarray, list, tuple)):
        return _collate_rows(samples)
    return _as_list(samples)


def _has_own_handler(sample: Any) -> bool:
    """Whether the user has added the type of `sample` to torch's table."""
    handlers = default_collate_fn_map
    handler = handlers.get(type(sample)) or next(
        (handlers[kind] for kind in handlers if isinstance(sample, kind)), None
    )
    return handler is not None and getattr(handler, "__module__", None) != _TORCH_HANDLERS


def _collate_arrays(arrays: Sequence[Any], ragged: bool) -> Any:
    """Joined by NumPy, which saves making a tensor of each sample."""
    first = arrays[0]
    if len({array.dtype for array in arrays}) > 1 or first.dtype.char not in _TENSOR_DTYPES:
        return _collate_tensors(arrays, ragged)
    shapes = {array.shape for array in arrays}
    if _stacks(shapes, ragged):
        return torch.from_numpy(np.array(arrays, first.dtype.newbyteorder("=")))
    if _like_rows(shapes):
        values = np.concatenate(arrays, dtype=first.dtype.newbyteorder("="))
        return _ragged(torch.from_numpy(values), map(len, arrays))
    return _collate_rows(arrays) if ragged else _as_list(arrays)


def _collate_tensors(samples: Sequence[Any], ragged: bool) -> Any:
    tensors = _as_list(samples)
    if not all(isinstance(each, torch.Tensor) for each in tensors):
        return tensors
    shapes = [tensor.shape for tensor in tensors]
    distinct = set(shapes)
    if _stacks(distinct, ragged):
        # Not `default_collate`, which in a worker makes a new shared-memory file for the result.
        return torch.stack(tensors)
    if _like_rows(distinct) and len({tensor.dtype for tensor in tensors}) == 1:
        return _ragged(torch.cat(tensors), (shape[0] for shape in shapes))
    return _collate_rows(tensors) if ragged else tensors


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
        return _convert(sample)
    values = _numbers(sample, promote=True)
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


def _stacks(shapes: set[tuple[int, ...]], ragged: bool) -> bool:
    return shapes == {()} or (len(shapes) == 1 and not ragged)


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
    return _like(first, fields)


def _collate_sequences(samples: Sequence[Any], layout: Layout) -> Any:
    ragged = layout.ragged
    even = len(set(map(len, samples))) == 1
    # Under `ragged`, only a tuple is taken for fields, so that equal lengths change nothing.
    are_fields = even and (not ragged or all(isinstance(sample, tuple) for sample in samples))
    # A plain tuple of numbers is a row, though, in a field that was named.
    if are_fields and not (layout.asked_by and type(samples[0]) is tuple):
        return _transpose(samples, layout)
    values = _numbers(list(itertools.chain.from_iterable(samples)), promote=ragged)
    if values is None:
        return _transpose(samples, layout) if are_fields else _as_list(samples)
    return _ragged(torch.from_numpy(values), map(len, samples))


def _transpose(samples: Sequence[Any], layout: Layout) -> Any:
    names = getattr(samples[0], "_fields", ())
    fields = [
        collate_field(field, layout.of_field(*names[at : at + 1], at))
        for at, field in enumerate(zip(*samples, strict=True))
    ]
    return _like(samples[0], fields)


def _like(sample: Any, fields: Any) -> Any:
    """A dict or list of fields in the sample's own kind of container, where torch keeps that."""
    kind = type(sample)
    if isinstance(sample, tuple):
        return kind(*fields) if hasattr(sample, "_fields") else fields
    if kind is type(fields):
        return fields
    try:
        if not isinstance(sample, MutableMapping | MutableSequence):
            return kind(fields)
        # A copy, since the container may have attributes.
        batch = copy.copy(sample)
        for key, field in fields.items() if type(fields) is dict else enumerate(fields):
            batch[key] = field
    except TypeError:
        return fields
    return batch


def _numbers(numbers: Sequence[Any], *, promote: bool) -> Any:
    """Python numbers of one type as an array. With `promote`, any that one dtype holds exactly."""
    kinds = set(map(type, numbers)) or {int}
    if len(kinds) == 1 and kinds <= _NUMBER_DTYPES.keys():
        dtypes: list[Any] = [_NUMBER_DTYPES[next(iter(kinds))]]
    elif promote and all(issubclass(kind, _NUMBERS) for kind in kinds):
        dtypes = [np.result_type(*(_NUMBER_DTYPES.get(kind, kind) for kind in kinds))]
    else:
        return None
    if promote and kinds <= {int, bool} and min(numbers, default=0) >= 0:
        dtypes.append(np.uint64)
    for dtype in dtypes:
        with contextlib.suppress(OverflowError):
            if np.dtype(dtype).char in _TENSOR_DTYPES:
                values = np.array(numbers, dtype)
                return values if len(kinds) == 1 or _holds_ints(values, numbers) else None
    return None


def _holds_ints(values: Any, numbers: Sequence[Any]) -> bool:
    pairs = zip(values.tolist(), numbers, strict=True)
    return all(held == int(given) for held, given in pairs if isinstance(given, int | np.integer))


def _as_list(samples: Sequence[Any]) -> list[Any]:
    return list(map(_convert, samples))


def _convert(sample: Any) -> Any:
    """`sample` with tensors in place of the arrays that torch can hold."""
    kind = type(sample)
    if kind in _ARRAYS and sample.dtype.char in _TENSOR_DTYPES:
        # A copy: the dataset's array may be read-only, reversed or in another byte order.
        return torch.from_numpy(np.array(sample, sample.dtype.newbyteorder("="), order="C"))
    if kind is dict:
        return {key: _convert(value) for key, value in sample.items()}
    return kind(map(_convert, sample)) if kind in (list, tuple) else sample


def convert_sample(sample: Any) -> Any:
    """What torch's `default_convert` gives, for every array that a batch would take too."""
    if type(sample) in _ARRAYS:
        return torch.from_numpy(sample) if _can_be_shared(sample) else _convert(sample)
    if isinstance(sample, np.generic) and sample.dtype.char in _TENSOR_DTYPES:
        return torch.from_numpy(np.array(sample))
    if isinstance(sample, Mapping):
        return _like(sample, {key: convert_sample(value) for key, value in sample.items()})
    if isinstance(sample, Sequence) and not isinstance(sample, str | bytes):
        return _like(sample, list(map(convert_sample, sample)))
    return sample


def _can_be_shared(array: Any) -> bool:
    dtype, flags = array.dtype, array.flags
    return (
        dtype.char in _TENSOR_DTYPES
        and dtype.isnative
        and flags.writeable
        and flags.aligned
        and all(stride >= 0 and stride % dtype.itemsize == 0 for stride in array.strides)
    )
