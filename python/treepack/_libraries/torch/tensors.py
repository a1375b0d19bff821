"""Tensors that are sparse, nested or have attributes, stored as the dense tensors inside them."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import numpy as np
import torch
from torch.nested._internal.nested_tensor import NestedTensor

from treepack._arrays.lookup import of_class
from treepack._libraries.torch.arrays import LIBRARY, refuse_annotations
from treepack._types.kind import Kind, checked_tuple, container_kind, damaged, value_kind
from treepack._types.spans import used_items
from treepack.errors import PackError

_SPARSE, _NESTED, _JAGGED = "torch.sparse", "torch.nested", "torch.jagged"
_ATTRIBUTES = "torch.attributes"
_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter
_BY_ROWS = "crow_indices", "col_indices"
_BY_COLUMNS = "ccol_indices", "row_indices"
# The methods that return the indices of a sparse tensor, by its layout.
_INDICES = {
    "coo": ("_indices",),
    "csr": _BY_ROWS,
    "bsr": _BY_ROWS,
    "csc": _BY_COLUMNS,
    "bsc": _BY_COLUMNS,
}


def _marks(tensor: Any, allowed_attributes: Container[str] = ()) -> tuple[bool, bool]:
    """Whether the tensor requires gradients, and whether it is a parameter."""
    refuse_annotations(tensor, allowed_attributes)
    return tensor.requires_grad, isinstance(tensor, _Parameter)


def _marked(tensor: Any, requires_grad: bool, is_parameter: bool) -> Any:
    """Restore what `_marks` read."""
    if is_parameter:
        return _Parameter(tensor, requires_grad)
    return tensor.detach().requires_grad_() if requires_grad else tensor


def _encode_sparse(tensor: Any) -> Any:
    layout, plain = str(tensor.layout).removeprefix("torch.sparse_"), tensor.detach()
    indices = tuple(getattr(plain, name)() for name in _INDICES[layout])
    values, is_coalesced = (
        (plain._values(), plain.is_coalesced()) if layout == "coo" else (plain.values(), False)
    )
    state = layout, tuple(tensor.shape), values, indices, is_coalesced
    try:
        _check_sparse(*state)
    except RuntimeError as error:
        raise PackError(f"torch finds the sparse tensor invalid ({error})") from None
    return *state, *_marks(tensor)


def _check_sparse(layout: str, shape: Any, values: Any, indices: Any, is_coalesced: bool) -> None:
    """Have torch check the indices on the host. A failed check on a GPU breaks its context."""
    _sparse(
        layout, shape, values.cpu(), [index.cpu() for index in indices], is_coalesced, check=True
    )


def _sparse(
    layout: str, shape: Any, values: Any, indices: Any, is_coalesced: bool, *, check: bool
) -> Any:
    options = {"size": shape, "check_invariants": check, "device": values.device}
    if layout == "coo":
        return torch.sparse_coo_tensor(*indices, values, is_coalesced=is_coalesced, **options)
    torch_layout = getattr(torch, f"sparse_{layout}")
    return torch.sparse_compressed_tensor(*indices, values, layout=torch_layout, **options)


def _decode_sparse(stored: Any) -> Any:
    *state, requires_grad, is_parameter = checked_tuple(
        stored, _SPARSE, str, tuple, _Tensor, tuple, bool, bool, bool
    )
    layout, _, values, indices, _ = state
    if layout not in _INDICES or len(indices) != len(_INDICES[layout]):
        raise damaged(_SPARSE)
    if not all(map(_is_plain, (values, *indices))) or not all(map(_holds_indices, indices)):
        raise damaged(_SPARSE)
    _check_sparse(*state)
    return _marked(_sparse(*state, check=False), requires_grad, is_parameter)


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is _Tensor and tensor.layout is torch.strided and not tensor.is_nested


def _holds_indices(tensor: Any) -> bool:
    return _is_plain(tensor) and tensor.dtype in (torch.int32, torch.int64)


def _encode_nested(tensor: Any) -> Any:
    rows = list(tensor.detach().unbind())
    # The empty tensor carries the dtype and the device, in case there are no rows.
    return rows, torch.empty(0, dtype=tensor.dtype, device=tensor.device), *_marks(tensor)


def _nested_cost(state: Any) -> int:
    rows, template, *_ = checked_tuple(state, _NESTED, list, _Tensor, bool, bool)
    if not all(_is_plain(row) and row.dtype == template.dtype for row in rows):
        raise damaged(_NESTED)
    return sum(row.nbytes for row in rows)


def _decode_nested(state: Any) -> Any:
    rows, template, *marks = state
    nested = torch.nested.nested_tensor(rows, dtype=template.dtype, device=template.device)
    if nested.is_cuda:
        # torch has only queued its copy of the rows, and the result must be ready on every stream.
        LIBRARY.current_stream(nested.get_device()).owner.synchronize()
    return _marked(nested, *marks)


def _encode_jagged(tensor: Any) -> Any:
    plain = tensor.detach()
    state = plain.values(), plain.offsets(), plain.lengths(), tensor._ragged_idx
    if not _is_jagged(*state):
        raise PackError("the nested tensor has rows that are out of order, or outside its values")
    return *_without_unused_values(*state), *_marks(tensor, {*vars(plain), "_is_param"})


def _without_unused_values(values: Any, offsets: Any, lengths: Any, axis: int) -> tuple[Any, ...]:
    """Drop the values that no row uses. `torch.nested.narrow` keeps all those of its source."""
    bounds = offsets.cpu().long()
    sizes = bounds.diff() if lengths is None else lengths.cpu().long()
    extent, mask, starts = used_items(bounds[:-1].numpy(), sizes.numpy())
    count = extent.stop - extent.start
    if mask is None and count == values.shape[axis - 1]:
        return values, offsets, lengths, axis
    # torch needs as many values as the sum of the rows' lengths, even if the rows overlap.
    needed = min(int(sizes.sum()), values.shape[axis - 1])
    values = values.narrow(axis - 1, extent.start, count)
    if mask is not None:
        used = torch.from_numpy(mask.nonzero()[0]).to(values.device)
        values = values.index_select(axis - 1, used)
    if (missing := needed - values.shape[axis - 1]) > 0:
        zeros = values.new_zeros((*values.shape[: axis - 1], missing, *values.shape[axis:]))
        values = torch.cat([values, zeros], axis - 1)
    # Keep the same offsets object if its values did not change: torch can add two jagged tensors
    # only if they share it.
    new_offsets = torch.from_numpy(np.append(starts, values.shape[axis - 1]))
    return values, offsets if new_offsets.equal(bounds) else new_offsets.to(offsets), lengths, axis


def _is_jagged(values: Any, offsets: Any, lengths: Any, axis: int) -> bool:
    """Whether these parts make a valid jagged tensor, with every row inside the values."""
    vectors = [offsets] if lengths is None else [offsets, lengths]
    if not all(_holds_indices(vector) and vector.ndim == 1 for vector in vectors) or not len(
        offsets
    ):
        return False
    if not (_is_plain(values) and 1 <= axis <= values.ndim):
        return False
    size, starts = values.shape[axis - 1], offsets.cpu().long()
    if ((starts < 0) | (starts > size)).any():
        return False
    lengths = starts.diff() if lengths is None else lengths.cpu().long()
    is_complete = len(lengths) == len(starts) - 1
    return is_complete and bool(((lengths >= 0) & (lengths <= size - starts[:-1])).all())


def _decode_jagged(stored: Any) -> Any:
    *state, requires_grad, is_parameter = checked_tuple(
        stored, _JAGGED, None, None, None, int, bool, bool
    )
    if not _is_jagged(*state):
        raise damaged(_JAGGED)
    return _marked(torch.nested.nested_tensor_from_jagged(*state), requires_grad, is_parameter)


def _without_attributes(tensor: Any) -> Any:
    refuse_annotations(tensor, vars(tensor))
    if hidden := _hidden_members(vars(tensor)):
        raise PackError(f"the tensor's attribute {hidden[0]!r} hides a member of its class")
    return _marked(tensor.detach(), tensor.requires_grad, type(tensor) is _Parameter)


def _hidden_members(attributes: dict[Any, Any]) -> list[Any]:
    """The attribute names that are not strings, or that would shadow a member of the class."""
    return [name for name in attributes if type(name) is not str or hasattr(_Parameter, name)]


def _with_attributes(tensor: Any, attributes: Any) -> Any:
    if type(attributes) is not dict or _hidden_members(attributes):
        raise damaged(_ATTRIBUTES)
    cls: type = type(tensor)
    if cls not in (_Tensor, _Parameter):
        if of_class(cls) is None:
            raise damaged(_ATTRIBUTES)
        # The option `arrays=` converted it to another library's array, which takes no attributes.
        return tensor
    # Set the attributes on a new object: `tensor` may also be at other places in the tree.
    result = _marked(tensor.detach(), tensor.requires_grad, cls is _Parameter)
    vars(result).update(attributes)
    return result


KINDS = {
    NestedTensor: value_kind(
        _JAGGED, _encode_jagged, _decode_jagged, feature="more types", shared=True
    )
}
# These tensors have the same class as a dense tensor, so `fallback_kind` tells them apart.
_FALLBACK_KINDS = {
    _SPARSE: value_kind(_SPARSE, _encode_sparse, _decode_sparse, feature="more types", shared=True),
    _NESTED: value_kind(
        _NESTED,
        _encode_nested,
        _decode_nested,
        feature="more types",
        shared=True,
        cost=_nested_cost,
    ),
    _ATTRIBUTES: container_kind(
        _ATTRIBUTES,
        _without_attributes,
        _with_attributes,
        feature="library values",
        shared=True,
        extra=vars,
    ),
}
OTHER_KINDS = list(_FALLBACK_KINDS.values())


def fallback_kind(tensor: Any) -> Kind | None:
    if type(tensor) not in (_Tensor, _Parameter):
        return None
    if vars(tensor):
        return _FALLBACK_KINDS[_ATTRIBUTES]
    is_sparse = str(tensor.layout).startswith("torch.sparse_")
    return (
        _FALLBACK_KINDS[_NESTED]
        if tensor.is_nested
        else _FALLBACK_KINDS[_SPARSE]
        if is_sparse
        else None
    )
