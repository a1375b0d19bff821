"""What torch's `default_collate` gives, with no shared-memory file for each tensor."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from treepack.torch._layout import Layout
from treepack.torch._samples import ARRAYS, TENSOR_DTYPES, copy_to_tensors, in_container_of

_TORCH_HANDLERS = default_collate.__module__

Shape = tuple[int, ...]
CollateField = Callable[[Sequence[Any], Layout], Any]


class UnevenError(Exception):
    """A field's rows differ in shape. Each container around it adds its key to `path`."""

    def __init__(self, first: Shape, at: int, other: Shape) -> None:
        super().__init__(first, at, other)
        self.path: list[Hashable] = []

    def explain(self) -> str:
        first, at, other = self.args
        field = "the field " + "".join(f"[{key!r}]" for key in self.path)
        ragged, pad = "True", "0"
        if self.path:
            ragged, pad = repr(self.path[-1:]), repr({self.path[-1]: 0})
        return (
            f"{field if self.path else 'the batch'} has rows of different sizes: {list(first)} in "
            f"sample 0, and {list(other)} in sample {at}. If they differ only in length, use "
            f"collate(ragged={ragged}) for a Ragged, or collate(pad={pad}) for a padded tensor"
        )


def collate_dense(samples: Sequence[Any], layout: Layout, collate_field: CollateField) -> Any:
    """As in torch, the first sample decides what the field is. `layout` may name one inside it."""
    first = samples[0]
    if has_own_handler(first):
        return default_collate(samples)
    if isinstance(first, torch.Tensor):
        return _stack_tensors(samples)
    if isinstance(first, np.ndarray):
        return _stack_arrays(samples)
    if isinstance(first, str | bytes) or not isinstance(first, Mapping | Sequence):
        return default_collate(samples)

    def collate_at(key: Hashable, rows: Sequence[Any], *aliases: Hashable) -> Any:
        try:
            return collate_field(rows, layout.of_field(key, *aliases))
        except UnevenError as error:
            error.path.insert(0, key)
            raise

    if isinstance(first, Mapping):
        fields = {key: collate_at(key, [sample[key] for sample in samples]) for key in first}
        return _mapping_like(first, fields)
    if isinstance(first, tuple) and hasattr(first, "_fields"):
        columns = enumerate(zip(*samples, strict=False))
        return type(first)(*(collate_at(first._fields[at], rows, at) for at, rows in columns))
    size = len(first)
    for at, sample in enumerate(samples):
        if len(sample) != size:
            raise UnevenError((size,), at, (len(sample),))
    columns = enumerate(zip(*samples, strict=False))
    return in_container_of(first, [collate_at(at, rows) for at, rows in columns])


def has_own_handler(sample: Any) -> bool:
    """Whether the user has added the type of `sample` to torch's table."""
    handlers = default_collate_fn_map
    handler = handlers.get(type(sample)) or next(
        (handlers[kind] for kind in handlers if isinstance(sample, kind)), None
    )
    return handler is not None and _is_own(handler)


def _is_own(handler: Any) -> bool:
    return bool(getattr(handler, "__module__", None) != _TORCH_HANDLERS)


def _mapping_like(sample: Any, fields: dict[Any, Any]) -> Any:
    if type(sample) is dict or not isinstance(sample, MutableMapping):
        return in_container_of(sample, fields)
    try:
        batch = copy.copy(sample)
        batch.update(fields)
    except TypeError:
        return fields
    return batch


def _check_even(shapes: list[Shape]) -> None:
    if len(set(shapes)) > 1:
        at = next(at for at, shape in enumerate(shapes) if shape != shapes[0])
        raise UnevenError(shapes[0], at, shapes[at])


def _stack_tensors(tensors: Sequence[Any]) -> Any:
    if tensors[0].is_nested or tensors[0].layout is not torch.strided:
        return default_collate(tensors)
    try:
        return torch.stack(list(tensors))
    except RuntimeError:
        _check_even([tensor.shape for tensor in tensors])
        raise


def _stack_arrays(arrays: Sequence[Any]) -> Any:
    dtype = arrays[0].dtype
    # torch hands arrays on to its handler for tensors.
    if dtype.char not in TENSOR_DTYPES or _is_own(default_collate_fn_map[torch.Tensor]):
        return default_collate(arrays)
    if set(map(type, arrays)) <= ARRAYS and len({array.dtype for array in arrays}) == 1:
        _check_even([array.shape for array in arrays])
        # Joined by NumPy, which saves making a tensor of each sample.
        return torch.from_numpy(np.array(arrays, dtype.newbyteorder("=")))
    return _stack_tensors([torch.as_tensor(copy_to_tensors(array)) for array in arrays])
