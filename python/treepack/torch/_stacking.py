"""Stacks samples as torch's `default_collate` does.

In a worker, `default_collate` allocates a shared-memory file for each tensor. This code does not,
because the whole batch is about to be packed into one shared block.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from treepack.torch._layout import Layout
from treepack.torch._private import has_custom_handler, is_handler_replaced
from treepack.torch._samples import (
    NUMPY_ARRAY_TYPES,
    TENSOR_DTYPES,
    copy_to_tensors,
    in_container_of,
)

Shape = tuple[int, ...]
CollateField = Callable[[Sequence[Any], Layout], Any]


class UnevenError(Exception):
    """A field's rows differ in shape. Each enclosing container adds its key to `path`."""

    def __init__(self, first: Shape, index: int, other: Shape) -> None:
        super().__init__(first, index, other)
        self.path: list[Hashable] = []

    def explain(self) -> str:
        first, index, other = self.args
        field = "the field " + "".join(f"[{key!r}]" for key in self.path)
        ragged, pad = "True", "0"
        if self.path:
            ragged, pad = repr(self.path[-1:]), repr({self.path[-1]: 0})
        return (
            f"{field if self.path else 'the batch'} has rows of different sizes: {list(first)} in "
            f"sample 0, and {list(other)} in sample {index}. If they differ only in length, use "
            f"collate(ragged={ragged}) for a Ragged, or collate(pad={pad}) for a padded tensor"
        )


def collate_dense(samples: Sequence[Any], layout: Layout, collate_field: CollateField) -> Any:
    """Collate one field by torch's rules, in which the first sample decides the field's type.

    The children of a container go through `collate_field`, because `layout` may make one of them
    ragged or padded.
    """
    first = samples[0]
    if has_custom_handler(first):
        return default_collate(samples)
    if isinstance(first, torch.Tensor):
        return _stack_tensors(samples)
    if isinstance(first, np.ndarray):
        return _stack_arrays(samples)
    if isinstance(first, str | bytes) or not isinstance(first, Mapping | Sequence):
        return default_collate(samples)

    def collate_child(key: Hashable, rows: Sequence[Any], *aliases: Hashable) -> Any:
        try:
            return collate_field(rows, layout.for_field(key, *aliases))
        except UnevenError as error:
            error.path.insert(0, key)
            raise

    if isinstance(first, Mapping):
        fields = {key: collate_child(key, [sample[key] for sample in samples]) for key in first}
        return in_container_of(first, fields)
    if isinstance(first, tuple) and hasattr(first, "_fields"):
        columns = enumerate(zip(*samples, strict=False))
        return type(first)(
            *(collate_child(first._fields[index], rows, index) for index, rows in columns)
        )
    size = len(first)
    for index, sample in enumerate(samples):
        if len(sample) != size:
            raise UnevenError((size,), index, (len(sample),))
    columns = enumerate(zip(*samples, strict=False))
    return in_container_of(first, [collate_child(index, rows) for index, rows in columns])


def _check_same_shape(shapes: list[Shape]) -> None:
    if len(set(shapes)) > 1:
        index = next(index for index, shape in enumerate(shapes) if shape != shapes[0])
        raise UnevenError(shapes[0], index, shapes[index])


def _stack_tensors(tensors: Sequence[Any]) -> Any:
    if tensors[0].is_nested or tensors[0].layout is not torch.strided:
        return default_collate(tensors)
    try:
        return torch.stack(list(tensors))
    except RuntimeError:
        _check_same_shape([tensor.shape for tensor in tensors])
        raise


def _stack_arrays(arrays: Sequence[Any]) -> Any:
    dtype = arrays[0].dtype
    # torch converts arrays to tensors and then calls the tensor handler, so a custom one applies.
    if dtype.char not in TENSOR_DTYPES or is_handler_replaced(torch.Tensor):
        return default_collate(arrays)
    if set(map(type, arrays)) <= NUMPY_ARRAY_TYPES and len({array.dtype for array in arrays}) == 1:
        _check_same_shape([array.shape for array in arrays])
        # Stacking in NumPy avoids creating a tensor for each sample.
        return torch.from_numpy(np.array(arrays, dtype.newbyteorder("=")))
    return _stack_tensors([torch.as_tensor(copy_to_tensors(array)) for array in arrays])
