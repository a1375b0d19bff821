"""Single samples: their arrays as tensors, and containers like theirs."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np
import torch

ARRAYS = frozenset({np.ndarray, np.memmap})
# The NumPy dtypes that torch has, by character: all numbers but the long doubles.
TENSOR_DTYPES = "?bBhHiIlLqQefdFD"


def in_container_of(sample: Any, fields: Any) -> Any:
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


def copy_to_tensors(sample: Any) -> Any:
    """`sample` with tensors in place of the arrays that torch can hold."""
    kind = type(sample)
    if kind in ARRAYS and sample.dtype.char in TENSOR_DTYPES:
        # A copy: the dataset's array may be read-only, reversed or in another byte order.
        return torch.from_numpy(np.array(sample, sample.dtype.newbyteorder("="), order="C"))
    if kind is dict:
        return {key: copy_to_tensors(value) for key, value in sample.items()}
    return kind(map(copy_to_tensors, sample)) if kind in (list, tuple) else sample


def convert_sample(sample: Any) -> Any:
    """What torch's `default_convert` gives, for every array that a batch would take too."""
    if type(sample) in ARRAYS:
        return torch.from_numpy(sample) if _can_be_shared(sample) else copy_to_tensors(sample)
    if isinstance(sample, np.generic) and sample.dtype.char in TENSOR_DTYPES:
        return torch.from_numpy(np.array(sample))
    if isinstance(sample, Mapping):
        return in_container_of(
            sample, {key: convert_sample(value) for key, value in sample.items()}
        )
    if isinstance(sample, Sequence) and not isinstance(sample, str | bytes):
        return in_container_of(sample, list(map(convert_sample, sample)))
    return sample


def _can_be_shared(array: Any) -> bool:
    dtype, flags = array.dtype, array.flags
    return (
        dtype.char in TENSOR_DTYPES
        and dtype.isnative
        and flags.writeable
        and flags.aligned
        and all(stride >= 0 and stride % dtype.itemsize == 0 for stride in array.strides)
    )
