"""The `Library` of torch, which packs dense tensors as raw memory."""

from __future__ import annotations

import functools
import operator
from collections.abc import Container, Hashable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from treepack._arrays.cuda import NamedStream
from treepack._arrays.exchange import DtypeRules, ExchangeRules, Getter
from treepack._arrays.fill import cast_exactly
from treepack._arrays.library import BETWEEN_PROCESSES, HOST, Column, Description, Library, Style
from treepack._native import Exchange
from treepack.errors import UnpackError

# The marks that a frame stores with a tensor.
_REQUIRES_GRAD, _PARAMETER = 2, 4

# Padding assigns these dtypes as they are, and views the others as ints.
_COMMON_FLOATS = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
_SHARED_WITH_NUMPY = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_NOT_IN_NUMPY = {
    *("bfloat16", "complex32", "bcomplex32", "float4_e2m1fn_x2", "float8_e8m0fnu"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
}
_DTYPES_BY_NAME = {
    name: getattr(torch, name)
    for name in (*_SHARED_WITH_NUMPY, *_NOT_IN_NUMPY)
    if hasattr(torch, name)
}
# NumPy has these as distinct types, although they equal the 64-bit ints.
_ALIASES = {"longlong": "int64", "ulonglong": "uint64"}
# What a `Style` holds for each torch dtype: the NumPy dtype, or else the format's name for it.
_STORED_DTYPES = {
    dtype: np.dtype(name) if name in _SHARED_WITH_NUMPY else name
    for name, dtype in _DTYPES_BY_NAME.items()
}
_DTYPES_BY_NAME |= {alias: _DTYPES_BY_NAME[name] for alias, name in _ALIASES.items()}

_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter
# Newer versions of torch have dropped named tensors, and this method with them.
_has_names = getattr(torch.Tensor, "has_names", None)


class Torch(Library):
    supports_ragged = True

    def describe(self, arrays: list[Any]) -> Iterable[Description]:
        return map(_describe, arrays)

    def wrap(self, arrays: list[Any], dtype: Any, marks: int) -> Iterable[Any]:
        if not self.supports_dtype(dtype):
            raise UnpackError(f"torch {torch.__version__} has no tensors of dtype {dtype}")
        if dtype in _ALIASES:
            arrays = [array.view(_ALIASES[dtype]) for array in arrays]
        tensors: Iterable[Any] = map(torch.from_numpy, arrays)
        if dtype in _NOT_IN_NUMPY:
            tensors = map(operator.methodcaller("view", _DTYPES_BY_NAME[dtype]), tensors)
        return _marked(tensors, marks) if marks else tensors

    def supports_dtype(self, dtype: Any) -> bool:
        return type(dtype) is str and dtype in _DTYPES_BY_NAME

    def check_has_devices(self) -> None:
        pass

    def from_numpy(self, array: Any) -> Any:
        """A tensor that shares a NumPy array's memory, or a copy if torch cannot share it."""
        name = array.dtype.name
        shareable = np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W"])
        if not self.supports_dtype(name):
            raise TypeError(f"torch has no tensors of dtype {array.dtype}")
        [tensor] = self.wrap(
            [shareable.view(f"u{shareable.itemsize}" if name in _NOT_IN_NUMPY else name)], name, 0
        )
        return tensor

    def still_owns(self, owners: list[Any], starts: list[int], ends: list[int]) -> bool:
        try:
            for owner, start, end in zip(owners, starts, ends):  # noqa: B905 - `strict=` is slower
                first = owner.data_ptr()
                # The owner is a tensor for a strided device array, and otherwise a storage.
                if type(owner) is _Tensor:
                    if first != start:
                        return False
                elif start < first or first + owner.nbytes() < end:
                    return False
        except RuntimeError:
            return False
        return True

    def concatenate(self, arrays: list[Any]) -> Any:
        return torch.concatenate(arrays)

    def pad(self, values: Any, present: NDArray[Any], fill: Any) -> tuple[Any, Any]:
        dtype, mask = values.dtype, torch.from_numpy(present).to(values.device)
        fill = fill.item() if isinstance(fill, np.generic | np.ndarray | torch.Tensor) else fill
        is_whole = isinstance(fill, float) and fill.is_integer() and not dtype.is_floating_point
        given = int(fill) if is_whole else fill
        stored = cast_exactly(fill, dtype, lambda: torch.full((1,), given, dtype=dtype))
        if str(dtype).removeprefix("torch.") not in _COMMON_FLOATS and not values.requires_grad:
            # torch cannot assign by mask in many dtypes, so use ints of the same size instead.
            bits = getattr(torch, f"int{8 * dtype.itemsize}")
            values, stored = values.resolve_conj().view(bits), stored.view(bits)
        padded = stored.to(values.device).reshape(()).expand(*mask.shape, *values.shape[1:]).clone()
        padded[mask] = values
        return padded if padded.dtype == dtype else padded.view(dtype), mask

    def move(self, array: Any, device: Any, non_blocking: bool) -> Any:
        return array.to(device, non_blocking=non_blocking)

    def pin(self, array: Any) -> Any:
        return array.pin_memory()

    def to_numpy(self, array: Any) -> Any:
        try:
            return array.numpy(force=True) if array.device.type == "cpu" else None
        except TypeError:
            raise TypeError(f"Arrow cannot hold values of dtype {array.dtype}") from None

    def may_use_cuda(self) -> bool:
        return bool(torch.cuda.is_initialized())

    def name_stream(self, stream: Any) -> NamedStream | None:
        # `torch.Stream` is for any kind of device, and only `torch.cuda.Stream` has the handle.
        if type(stream) is not torch.Stream or stream.device.type != "cuda":
            return None
        names = "stream_id", "device_index", "device_type"
        cuda_stream = torch.cuda.Stream(**{name: getattr(stream, name) for name in names})
        return NamedStream.of(cuda_stream, cuda_stream.cuda_stream)

    def device_placement(self, dtype: Any) -> tuple[Library, Hashable] | None:
        # `torch.save` refuses tensors of different dtypes on one storage.
        return (self, dtype) if self.supports_dtype(dtype) else None

    def current_stream(self, device: int) -> NamedStream:
        stream = torch.cuda.current_stream(device)
        return NamedStream(stream.cuda_stream, device, stream)

    def device_arrays(self, memory: Any, position: int, column: Column) -> list[Any]:
        items = memory.view(_DTYPES_BY_NAME[column.dtype])
        width = items.element_size()
        # `unsafe_split_with_sizes` and `.data` both give each tensor its own version counter, so
        # that changing one tensor in place does not invalidate another's autograd graph.
        if column.trailing is not None:
            shape = sum(column.dims), *column.trailing
            rows = items.as_strided(shape, column.strides(shape, 1), position // width)
            tensors = rows.unsafe_split_with_sizes(column.dims)
        else:
            tensors = (
                items.as_strided(shape, column.strides(shape, 1), (position + start) // width).data
                for start, shape in zip(column.starts, column.dims, strict=True)
            )
        return list(_marked(tensors, column.marks))


LIBRARY = Torch("torch")


def _describe(tensor: Any) -> Description:
    """Any tensor that this converts or refuses must be unusual under `_exchange_rules`."""
    marks = _REQUIRES_GRAD if tensor.requires_grad else 0
    if type(tensor) is _Parameter:
        marks |= _PARAMETER
    if tensor.__dict__ or (_has_names and _has_names(tensor)):
        refuse_annotations(tensor)
    dtype = tensor.dtype
    if tensor.is_neg() or (dtype.is_complex and tensor.is_conj()):
        tensor = _resolved(tensor)
    # Sparse, nested and quantized tensors fail one of these calls, which saves testing for them.
    try:
        storage, (style, itemsize) = tensor.untyped_storage(), _HOST_STYLES[dtype]
        shape, address = tensor.shape, tensor.data_ptr()
        strides, extent = (
            (None, tensor.nbytes) if tensor.is_contiguous() else _strides_and_extent(tensor)
        )
    except (KeyError, RuntimeError) as error:
        raise TypeError(_refusal_message(tensor, error)) from None

    # The owner must hold the memory even if another thread assigns to `tensor.data`.
    if tensor.is_cpu:
        if BETWEEN_PROCESSES.get() and storage.is_shared():
            raise TypeError("a tensor in shared memory is pickled, so that it stays shared")
        owner, style = storage, _style(dtype, HOST, marks) if marks else style
    elif tensor.is_cuda:
        # The download of a strided tensor describes its owner again, to get the strides.
        owner = storage if strides is None else tensor.detach()
        style = _style(dtype, tensor.get_device(), marks)
    else:
        fix = "it has no data" if tensor.is_meta else "call .cpu() first"
        raise TypeError(f"cannot pack a tensor on the {tensor.device.type} device: {fix}")
    if extent and (not address or tensor.storage_offset() * itemsize + extent > storage.nbytes()):
        raise TypeError("cannot pack a tensor whose storage was freed, shrunk or never allocated")
    return owner, address, shape, strides, style


def _strides_and_extent(tensor: Any) -> tuple[tuple[int, ...], int]:
    """The strides in bytes of a non-empty tensor, and how many bytes it spans."""
    itemsize = tensor.element_size()
    strides = tuple(stride * itemsize for stride in tensor.stride())
    reaches = ((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    return strides, sum(reaches) + itemsize


@functools.cache
def _style(dtype: Any, device: int, marks: int) -> Style:
    return Style(LIBRARY.code, _STORED_DTYPES[dtype], device, marks, is_movable=True)


_HOST_STYLES = {dtype: (_style(dtype, HOST, 0), dtype.itemsize) for dtype in _STORED_DTYPES}


def _exchange_rules() -> ExchangeRules:
    unusual: list[Getter] = ["__dict__", _Tensor.is_neg, *([_has_names] if _has_names else [])]
    common = ("int64", "float32", "bfloat16")
    every_marks = range((_REQUIRES_GRAD | _PARAMETER) + 1)
    return ExchangeRules(
        classes=[(_Tensor, 0), (_Parameter, _PARAMETER)],
        marks=[("requires_grad", _REQUIRES_GRAD)],
        dtype="dtype",
        dtypes=[
            DtypeRules(
                dtype,
                name,
                styles=[_style(dtype, HOST, marks) for marks in every_marks],
                unusual=[*unusual, _Tensor.is_conj] if dtype.is_complex else unusual,
            )
            # The native module searches this list in order, so the common dtypes come first.
            for name, dtype in sorted(
                _DTYPES_BY_NAME.items(), key=lambda item: item[0] not in common
            )
            if name not in _ALIASES
        ],
        owner=_Tensor.untyped_storage,
        owner_class=torch.UntypedStorage,
        owner_address=torch.UntypedStorage.data_ptr,
        owner_size=torch.UntypedStorage.nbytes,
        # Whether a tensor in shared memory is refused depends on `BETWEEN_PROCESSES`.
        unusual_owner=["is_shared()"],
    )


# Older versions of torch have no exchange table, and all their tensors go through `_describe`.
LIBRARY.exchange = Exchange.open(
    getattr(_Tensor, "__dlpack_c_exchange_api__", None), _exchange_rules()
)


def _marked(tensors: Iterable[Any], marks: int) -> Iterable[Any]:
    """Make the tensors parameters, or make them require gradients, as the marks say."""
    if marks & _PARAMETER:
        return (_Parameter(tensor, bool(marks & _REQUIRES_GRAD)) for tensor in tensors)
    return (tensor.requires_grad_() for tensor in tensors) if marks else tensors


def _resolved(tensor: Any) -> Any:
    """A copy with the lazy conjugation and negation applied."""
    if not tensor.is_cuda:
        return tensor.detach().resolve_conj().resolve_neg()
    if torch.cuda.is_current_stream_capturing():
        raise TypeError("cannot pack a tensor while a CUDA graph is being captured")
    # Synchronize before and after the copy. It runs on the current stream, but the caller may have
    # passed another stream to `pack`.
    torch.cuda.synchronize(tensor.device)
    resolved = tensor.detach().resolve_conj().resolve_neg()
    torch.cuda.synchronize(tensor.device)
    return resolved


def refuse_annotations(tensor: Any, allowed: Container[str] = ()) -> None:
    """Refuse a tensor with named dimensions, or with any attribute that is not `allowed`."""
    if _has_names and _has_names(tensor):
        raise TypeError("cannot pack a tensor with named dimensions: pack tensor.rename(None)")
    if names := [name for name in tensor.__dict__ if name not in allowed]:
        raise TypeError(
            f"cannot pack a tensor with the attribute {names[0]!r}: "
            "pack tensor.detach() to leave it behind"
        )


def _refusal_message(tensor: Any, error: Exception) -> str:
    if tensor.is_quantized:
        return "cannot pack a quantized tensor: pack tensor.int_repr() or tensor.dequantize()"
    if tensor.layout is not torch.strided:
        return f"cannot pack a tensor of layout {tensor.layout}: pack tensor.to_dense()"
    if tensor.dtype not in _STORED_DTYPES:
        return f"cannot pack a tensor of dtype {tensor.dtype}: pack a view of it as integers"
    return f"cannot pack a tensor that has no memory of its own ({error})"
