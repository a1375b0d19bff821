"""Collation as torch does it, extended to samples whose shapes differ."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from treepack.ragged import Ragged

_NUMBERS = (int, float, np.number, np.bool_)
_NUMBER_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64}
_ARRAYS = frozenset({np.ndarray, np.memmap})
# The NumPy dtypes that torch has, by character: all numbers but the long doubles.
_TENSOR_DTYPES = "?bBhHiIlLqQefdFD"
_TORCH_HANDLERS = default_collate.__module__


def collate_field(samples: Sequence[Any], ragged: bool) -> Any:
    """One field of every sample as a tensor, a `Ragged`, a container of those, or a list."""
    kinds = set(map(type, samples))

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
        return _collate_mappings(samples, ragged)
    if all_are(Sequence) and not any(issubclass(each, str | bytes) for each in kinds):
        return _collate_sequences(samples, ragged)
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
    return _as_list(arrays)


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
    return tensors


def _stacks(shapes: set[tuple[int, ...]], ragged: bool) -> bool:
    return shapes == {()} or (len(shapes) == 1 and not ragged)


def _like_rows(shapes: set[tuple[int, ...]]) -> bool:
    return () not in shapes and len({shape[1:] for shape in shapes}) == 1


def _ragged(values: Any, lengths: Any) -> Ragged:
    return Ragged(values, list(itertools.accumulate(lengths, initial=0)))


def _collate_mappings(samples: Sequence[Any], ragged: bool) -> Any:
    first = samples[0]
    keys = first.keys()
    if any(sample.keys() != keys for sample in samples):
        return _as_list(samples)
    fields = {key: collate_field([sample[key] for sample in samples], ragged) for key in keys}
    return _like(first, fields)


def _collate_sequences(samples: Sequence[Any], ragged: bool) -> Any:
    first = samples[0]
    even = len(set(map(len, samples))) == 1
    if not even or (ragged and isinstance(first, list)):
        numbers = _collate_numbers(samples)
        if numbers is not None:
            return numbers
    if not even:
        return _as_list(samples)
    fields = [collate_field(field, ragged) for field in zip(*samples, strict=True)]
    return _like(first, fields)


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


def _collate_numbers(rows: Sequence[Any]) -> Ragged | None:
    """Lists of Python numbers of one type, as a tokenizer gives them."""
    numbers = list(itertools.chain.from_iterable(rows))
    kinds = set(map(type, numbers)) or {int}
    if len(kinds) > 1 or not kinds <= _NUMBER_DTYPES.keys():
        return None
    try:
        values: Any = np.array(numbers, _NUMBER_DTYPES[kinds.pop()])
    except OverflowError:
        return None
    return _ragged(torch.from_numpy(values), map(len, rows))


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
