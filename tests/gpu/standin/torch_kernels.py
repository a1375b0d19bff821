"""Twins for torch's kernels: each operation is computed by its CPU version.

Its inputs are read as the current stream would find them, and its results are queued on that
stream, so they arrive late and the race detector sees them. Allocation, views, streams, events and
every copy that needs no kernel remain torch's own CUDA code.
"""

import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

# These launch no kernel. Nor do views.
_KEPT = {
    "_efficientzerotensor",
    "_local_scalar_dense",
    "_pin_memory",
    "empty",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
}
# These do not read their first argument, so they run no earlier work of the stream.
_OVERWRITING = {"copy_", "fill_", "zero_"}
_overrides = []


def install(controls):
    library = torch.library.Library("aten", "IMPL")
    _overrides.append(library)
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    with warnings.catch_warnings():
        # torch warns that a kernel is overridden.
        warnings.simplefilter("ignore")
        for name in names:
            namespace, _, name = name.partition("::")
            base, _, overload = name.partition(".")
            if namespace != "aten" or base in _KEPT:
                continue
            returns = torch._C._get_schema(f"aten::{base}", overload).returns
            if not any(each.alias_info and not each.alias_info.is_write for each in returns):
                library.impl(name, functools.partial(_run, controls, base, overload), "CUDA")
        library.impl("copy_", functools.partial(_copy, controls), "CUDA")


def uninstall():
    """torch launches its real kernels again, which the stand-in cannot run."""
    _overrides.pop()._destroy()


def _copy(controls, target, source, non_blocking=False):
    """torch does a copy between the host and a device with a memcpy, and other copies around it."""
    is_memcpy = (
        (target.dtype, target.is_conj(), target.is_neg())
        == (source.dtype, source.is_conj(), source.is_neg())
        and _steps(target) == _steps(source)
        and _is_dense(target)
    )
    if is_memcpy or not (target.is_cuda and source.is_cuda) or not target.numel():
        # One function is registered for every device, and it looks at the tensors.
        cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
        return torch.ops.aten.copy_.default.redispatch(cpu, target, source, non_blocking)
    if target.device != source.device:
        return target.copy_(source.contiguous().to(target.device))
    return _run(controls, "copy_", "", target, source)


def _steps(tensor):
    return [pair for pair in zip(tensor.shape, tensor.stride(), strict=True) if pair[0] != 1]


def _span(tensor):
    """The bytes from the first item to the end of the last."""
    items = 1 + sum((length - 1) * step for length, step in _steps(tensor))
    return items * tensor.element_size() if tensor.numel() else 0


def _is_dense(tensor):
    return _span(tensor) == tensor.numel() * tensor.element_size()


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and value.is_cuda


def _run(controls, name, overload, *arguments, **options):
    operation = getattr(getattr(torch.ops.aten, name), overload or "default")
    leaves = tree_leaves((arguments, options))
    device = next((leaf.device for leaf in leaves if _is_on_device(leaf)), options.get("device"))
    parameters = operation._schema.arguments
    given = dict(zip((each.name for each in parameters), arguments, strict=False)) | options
    written = [each for each in parameters if each.alias_info and each.alias_info.is_write]
    changed = tree_leaves([given.get(each.name) for each in written])
    unread = arguments[0] if name in _OVERWRITING else options.get("out")
    with torch.cuda.device(device), torch.no_grad():
        kernel = _Kernel(controls, device, unread)
        results = operation(*tree_map(kernel.read, arguments), **tree_map(kernel.read, options))
        for tensor in filter(_is_on_device, changed):
            kernel.write(tensor, kernel.read(tensor))
        return tree_map(kernel.upload, results)


class _Kernel:
    """The host's copies of the tensors of one operation."""

    def __init__(self, controls, device, unread):
        self._call, self._device, self._unread = controls.call, device, unread
        self._stream = torch.cuda.current_stream(device).cuda_stream
        self._copies, self._originals = {}, {}
        # Like a launch, this gives the thread a context.
        controls.runtime.cudaFree(None)

    def read(self, value):
        if not _is_on_device(value):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        if id(value) not in self._copies:
            copy = _empty_like(value, "cpu")
            if _span(value) and not (value is self._unread and _is_dense(value)):
                self._call("peek", self._stream, copy.data_ptr(), value.data_ptr(), _span(value))
                self._call("queue_access", self._stream, None, value.data_ptr(), _span(value))
            self._copies[id(value)], self._originals[id(copy)] = copy, value
        return self._copies[id(value)]

    def write(self, tensor, copy):
        if tensor.shape != copy.shape:
            tensor.resize_(copy.shape)
            copy = copy.contiguous()
        if _span(tensor):
            self._call(
                "queue_access", self._stream, copy.data_ptr(), tensor.data_ptr(), _span(copy)
            )

    def upload(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in self._originals:
            return self._originals[id(value)]
        if value.layout != torch.strided or value.is_nested:
            return value.to(self._device)
        tensor = _empty_like(value, self._device)
        self.write(tensor, value)
        return tensor


def _empty_like(tensor, device):
    result = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    torch._C._set_conj(result, tensor.is_conj())
    torch._C._set_neg(result, tensor.is_neg())
    return result
