"""The `Library` of torch, which packs dense tensors as raw memory."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Container, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from treepack._arrays.cuda import CHECKLIST, LEGACY_STREAM, CudaUsageError, NamedStream
from treepack._arrays.exchange import DtypeRules, ExchangeRules, Getter
from treepack._arrays.fill import cast_exactly
from treepack._arrays.library import BETWEEN_PROCESSES, HOST, Description, Library, Part, Style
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
# These two private functions are many times as fast as the public ones, which serve without them.
_raw_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)


class Torch(Library):
    supports_ragged, memory_error = True, torch.cuda.OutOfMemoryError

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
                if start < first or first + owner.nbytes() < end:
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

    def can_upload(self, dtype: Any) -> bool:
        return self.supports_dtype(dtype)

    def count_devices(self) -> int:
        _start_cuda()
        return int(torch.cuda.device_count())

    def current_device(self) -> int:
        _start_cuda()
        device: int = _raw_device()
        return device

    def may_use_cuda(self) -> bool:
        return bool(torch.cuda.is_initialized())

    def name_stream(self, stream: Any) -> NamedStream | None:
        # `torch.Stream` is for any kind of device, and only `torch.cuda.Stream` has the handle.
        if type(stream) is not torch.Stream or stream.device.type != "cuda":
            return None
        names = "stream_id", "device_index", "device_type"
        cuda_stream = torch.cuda.Stream(**{name: getattr(stream, name) for name in names})
        return NamedStream.of(cuda_stream, cuda_stream.cuda_stream)

    def current_stream(self, device: int) -> NamedStream:
        # Select the device first, or torch would create a context on the current one.
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream()
        return NamedStream(stream.cuda_stream, device, stream)

    def stream_handle(self, device: int) -> int:
        if _raw_stream is None or _raw_device() != device:
            return self.current_stream(device).handle
        handle: int = _raw_stream(device)
        return handle

    def set_stream(self, device: int, stream: NamedStream) -> None:
        with torch.cuda.device(device):
            torch.cuda.set_stream(_as_torch_stream(stream, device))

    def allocate(self, size: int, device: int) -> tuple[object, int]:
        memory = torch.empty(size, dtype=torch.uint8, device=_cuda_device(device))
        return memory, memory.data_ptr()

    def can_lend_to(self, stream: NamedStream) -> bool:
        # Under a pluggable allocator, such as RMM's, `record_stream` does nothing.
        if torch.cuda.get_allocator_backend() not in ("native", "cudaMallocAsync"):
            return False
        # torch never destroys its own streams. The id of anyone else's is its handle.
        is_own = isinstance(stream.owner, torch.cuda.Stream)
        return stream.handle <= LEGACY_STREAM or (
            is_own and stream.owner.stream_id != stream.handle
        )

    def empty_arrays(
        self, parts: list[Part], device: int, separate: bool, borrower: NamedStream | None
    ) -> tuple[list[Any], list[int], bool]:
        # Each part has a storage of its own, because `torch.save` writes a tensor's whole storage.
        place, arrays, addresses = _cuda_device(device), [], []
        user = borrower and _as_torch_stream(borrower, device)
        for shape, strides, dtype, marks, lengths, _, _ in parts:
            if strides is None:
                array = torch.empty(size=shape, dtype=_DTYPES_BY_NAME[dtype], device=place)
            else:
                array = torch.empty_strided(
                    shape, strides, dtype=_DTYPES_BY_NAME[dtype], device=place
                )
            addresses.append(array.data_ptr())
            if user is not None:
                array.record_stream(user)
            if lengths:
                # This gives each row its own version counter, so that changing one in place does
                # not invalidate another's autograd graph.
                array = list(array.unsafe_split_with_sizes(lengths))
            elif marks:
                [array] = _marked([array], marks)
            arrays.append(array)
        return arrays, addresses, False

    def copy_bytes(
        self, host: int, address: int, size: int, device: int, *, to_device: bool
    ) -> None:
        # torch has no call that takes an address, so each is wrapped in a tensor.
        on_host = torch.frombuffer((ctypes.c_char * size).from_address(host), dtype=torch.uint8)
        interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
        with torch.cuda.device(device):
            exporter = SimpleNamespace(__cuda_array_interface__=interface)
            on_device = torch.as_tensor(exporter, device=_cuda_device(device))
            on_device.copy_(on_host) if to_device else on_host.copy_(on_device)


LIBRARY = Torch("torch")


def _start_cuda() -> None:
    # This is false again in a forked child, where `init` then raises.
    if torch.cuda.is_initialized():
        return
    try:
        if not torch.cuda.is_available():
            raise RuntimeError("this build of torch has no CUDA, or sees no device")
        torch.cuda.init()
    except RuntimeError as error:
        advice = f'{CHECKLIST}; or unpack with device="cpu"'
        raise CudaUsageError(f"torch finds no usable GPU ({error}): {advice}") from error


@functools.cache
def _cuda_device(number: int) -> Any:
    return torch.device("cuda", number)


def _as_torch_stream(stream: NamedStream, device: int) -> Any:
    if isinstance(stream.owner, torch.cuda.Stream):
        return stream.owner
    with torch.cuda.device(device):
        if stream.handle <= LEGACY_STREAM:
            return torch.cuda.default_stream()
        return torch.cuda.ExternalStream(stream.handle)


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

    if tensor.is_cpu:
        if BETWEEN_PROCESSES.get() and storage.is_shared():
            raise TypeError("a tensor in shared memory is pickled, so that it stays shared")
        style = _style(dtype, HOST, marks) if marks else style
    elif tensor.is_cuda:
        style = _style(dtype, tensor.get_device(), marks)
    else:
        fix = "it has no data" if tensor.is_meta else "call .cpu() first"
        raise TypeError(f"cannot pack a tensor on the {tensor.device.type} device: {fix}")
    if extent and (not address or tensor.storage_offset() * itemsize + extent > storage.nbytes()):
        raise TypeError("cannot pack a tensor whose storage was freed, shrunk or never allocated")
    # The storage holds the memory even if another thread assigns to `tensor.data`.
    return storage, address, shape, strides, style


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
        device_style=_style,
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
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise TypeError("cannot pack a tensor while a CUDA graph is being captured")
    return tensor.detach().resolve_conj().resolve_neg()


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
