"""Converts the arrays in one sample to tensors, and rebuilds a sample's containers."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np
import torch

NUMPY_ARRAY_TYPES = frozenset({np.ndarray, np.memmap})
# The `dtype.char` of each NumPy dtype that torch supports: every number but the long doubles.
TENSOR_DTYPES = "?bBhHiIlLqQefdFD"


def in_container_of(sample: Any, fields: Any) -> Any:
    """Put `fields`, a dict or a list, in a container of the same type as `sample`.

    As in torch, `fields` is returned as it is for a plain tuple, or a type that cannot be rebuilt.
    """
    cls = type(sample)
    if isinstance(sample, tuple):
        return cls(*fields) if hasattr(sample, "_fields") else fields
    if cls is type(fields):
        return fields
    try:
        if not isinstance(sample, MutableMapping | MutableSequence):
            return cls(fields)
        # Copy the container, to keep any attributes that it has.
        batch = copy.copy(sample)
        if isinstance(batch, MutableMapping):
            batch.update(fields)
        else:
            for index, field in enumerate(fields):
                batch[index] = field
    except TypeError:
        return fields
    return batch


def copy_to_tensors(sample: Any) -> Any:
    """`sample` with tensors in place of the arrays that torch can hold."""
    cls = type(sample)
    if cls in NUMPY_ARRAY_TYPES and sample.dtype.char in TENSOR_DTYPES:
        # Copy, because the dataset's array may be read-only, reversed or in another byte order.
        return torch.from_numpy(np.array(sample, sample.dtype.newbyteorder("="), order="C"))
    if cls is dict:
        return {key: copy_to_tensors(value) for key, value in sample.items()}
    return cls(map(copy_to_tensors, sample)) if cls in (list, tuple) else sample


def convert_sample(sample: Any) -> Any:
    """Like torch's `default_convert`, but copies the arrays that torch cannot use in place."""
    if type(sample) in NUMPY_ARRAY_TYPES:
        return torch.from_numpy(sample) if _can_share_memory(sample) else copy_to_tensors(sample)
    if isinstance(sample, np.generic) and sample.dtype.char in TENSOR_DTYPES:
        return torch.from_numpy(np.array(sample))
    if isinstance(sample, Mapping):
        return in_container_of(
            sample, {key: convert_sample(value) for key, value in sample.items()}
        )
    if isinstance(sample, Sequence) and not isinstance(sample, str | bytes):
        return in_container_of(sample, list(map(convert_sample, sample)))
    return sample


def _can_share_memory(array: Any) -> bool:
    dtype, flags = array.dtype, array.flags
    return (
        dtype.char in TENSOR_DTYPES
        and dtype.isnative
        and flags.writeable
        and flags.aligned
        and all(stride >= 0 and stride % dtype.itemsize == 0 for stride in array.strides)
    )
