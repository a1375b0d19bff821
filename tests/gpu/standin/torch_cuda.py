"""torch's CUDA calls on the stand-in's machine.

Tensors are real host tensors that lie in the machine's device memory, and operations on them are
torch's own host ones, queued to run late. Streams, events and the allocator are only a model of
torch's, so this shows less than the stand-in does for CuPy.
"""

import contextlib
import ctypes
import os
import threading
from types import SimpleNamespace

import cupy
import numpy as np
import torch
from cupy.cuda import runtime

from gpu import STANDIN as machine
from gpu.standin.machine import DEVICE, PINNED, Access

_thread = threading.local()
# Any other operation would run at once, on bytes that have not arrived.
_QUEUED = {"add", "arange", "copy_", "minimum", "ones", "searchsorted", "take"}
_GRAIN = 512


class Stream:
    def __init__(self, handle=None, device=None, **identity):
        self.cuda_stream = identity.get("stream_id", handle)
        self.device_index = identity.get("device_index", device)

    def record_event(self, event):
        with machine.visiting(self.device_index):
            event.handle = runtime.eventCreateWithFlags(0)
            runtime.eventRecord(event.handle, self.cuda_stream)
        return event


class Event:
    def __init__(self, blocking=False):
        self.handle = None

    def synchronize(self):
        runtime.eventSynchronize(self.handle)


def current_stream(device=None):
    device = machine.device if device is None else device
    return vars(_thread).setdefault("streams", {}).get(device) or Stream(0, device)


@contextlib.contextmanager
def stream(chosen):
    """As in torch, setting a stream sets its device too, both ways."""
    device, before = machine.device, current_stream(chosen.device_index)
    machine.device, _thread.streams[chosen.device_index] = chosen.device_index, chosen
    try:
        yield
    finally:
        machine.device, _thread.streams[chosen.device_index] = device, before


@contextlib.contextmanager
def device(number):
    with machine.visiting(number), _Operations():
        yield


def _init():
    if os.getpid() != machine.pid:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")


def _status_of(call):
    def checked(*arguments):
        try:
            call(*arguments)
        except runtime.CUDARuntimeError as error:
            _thread.last_error = error
            return error.status
        return 0

    return checked


def take_last_error():
    """What the next kernel's launch would raise."""
    return vars(_thread).pop("last_error", None)


def _home(tensor):
    return _storage_home(tensor.untyped_storage())


def _storage_home(storage):
    found = machine.find(storage.data_ptr())
    return found.device if found and found.kind == DEVICE else -1


def _over(address, size, owner):
    memory = (ctypes.c_char * size).from_address(address)
    memory.owner = owner
    return torch.frombuffer(memory, dtype=torch.uint8)


def _empty(shape, dtype):
    """Like torch's allocator, CuPy's pool hands freed memory straight back to the same stream."""
    count, before = int(np.prod(shape)), cupy.cuda.get_current_stream()
    own = SimpleNamespace(__cuda_stream__=lambda: (0, current_stream().cuda_stream))
    try:
        cupy.cuda.Stream.from_external(own).use()
        memory = cupy.cuda.alloc(max(1, count) * dtype.itemsize)
    except MemoryError as error:
        raise torch.cuda.OutOfMemoryError(str(error)) from None
    finally:
        before.use()
    return _over(memory.ptr, max(1, count) * dtype.itemsize, memory).view(dtype)[:count].view(shape)


def _access(tensor, writes):
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    start, size = tensor.data_ptr(), (reach + 1) * tensor.element_size()
    inside = machine.find(start) is machine.find(start + size - 1)
    machine.require(inside and _home(tensor) == machine.device, "an operand out of bounds")
    return Access(start, start + size, writes)


def _taken(source, indices):
    """`take` reads just what its indices name, which must all be memory of the device."""
    grains = np.unique((source.data_ptr() + indices.numpy() * source.element_size()) // _GRAIN)
    starts = (grains * _GRAIN).tolist()
    machine.require(all(map(machine.find, starts)), "a take out of bounds")
    return [Access(start, start + _GRAIN, writes=False) for start in starts]


def _queue(function, arguments, options):
    if error := take_last_error():
        raise RuntimeError(f"CUDA error: {error}")
    name, out = function.__name__, options.pop("out", None)
    inputs = [it for it in arguments if isinstance(it, torch.Tensor) and it.numel()]
    if name == "copy_":
        out, function, arguments, inputs = arguments[0], torch.clone, arguments[1:], inputs[1:]
    elif out is None:
        like = [it.to("meta") if isinstance(it, torch.Tensor) else it for it in arguments]
        result = function(*like, **options, **({} if inputs else {"device": "meta"}))
        out = _empty(result.shape, result.dtype)
    reads = [_access(it, writes=False) for it in inputs[name == "take" :]]
    accesses = [*reads, _access(out, writes=True)]

    def run():
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            out.copy_(function(*arguments, **options))
            return accesses + (_taken(*arguments) if name == "take" else [])

    machine.counts["kernels"] += 1
    machine.queue(name, current_stream().cuda_stream, run)
    return out


def _transfer(target, source, non_blocking=False):
    machine.require(target.is_contiguous() and source.is_contiguous(), "a strided transfer")
    handle = current_stream().cuda_stream
    direction = runtime.memcpyHostToDevice if target.is_cuda else runtime.memcpyDeviceToHost
    try:
        runtime.memcpyAsync(target.data_ptr(), source.data_ptr(), source.nbytes, direction, handle)
    except runtime.CUDARuntimeError as error:
        raise RuntimeError(f"CUDA error: {str(error).partition(': ')[2]}") from None
    if not non_blocking:
        runtime.streamSynchronize(handle)
    return target


class _Operations(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, dict(options or {})
        is_made_there = str(options.get("device")).startswith("cuda")
        if is_made_there:
            number = torch.device(options.pop("device")).index
            machine.require(number in (None, machine.device), f"{name} on another device")
        if name == "as_tensor" and is_made_there:
            interface = arguments[0].__cuda_array_interface__
            return _over(interface["data"][0], *interface["shape"], arguments[0])
        if name == "empty" and is_made_there:
            return _empty(*arguments, **options)
        places = [it.is_cuda for it in arguments if isinstance(it, torch.Tensor)]
        if name == "copy_" and len(set(places)) == 2:
            return _transfer(*arguments, **options)
        if name in _QUEUED and (is_made_there or any(places)):
            return _queue(function, arguments, options)
        return function(*arguments, **options)


def install(patch):
    """`patch` is pytest's `MonkeyPatch`."""
    cudart = SimpleNamespace(
        cudaHostRegister=_status_of(lambda *arguments: runtime.hostRegister(*arguments)),
        cudaHostUnregister=_status_of(runtime.hostUnregister),
    )
    calls = {
        "is_available": lambda: True,
        "init": _init,
        "device_count": lambda: runtime.getDeviceCount(),
        "current_device": runtime.getDevice,
        "device": device,
        "stream": stream,
        "current_stream": current_stream,
        "default_stream": lambda number: Stream(0, number),
        "is_current_stream_capturing": lambda: current_stream().cuda_stream in machine.capturing,
        "Stream": Stream,
        "ExternalStream": Stream,
        "Event": Event,
        "cudart": lambda: cudart,
    }
    methods = {
        "is_cpu": property(lambda tensor: _home(tensor) < 0),
        "is_cuda": property(lambda tensor: _home(tensor) >= 0),
        "get_device": _home,
        "is_pinned": lambda it: runtime.pointerGetAttributes(it.data_ptr()).type == PINNED,
    }
    # torch calls every CUDA storage shared. That also keeps these tensors from DLPack's exchange
    # table, which would say that they are on the host.
    is_shared = torch.UntypedStorage.is_shared
    patch.setattr(
        torch.UntypedStorage,
        "is_shared",
        lambda storage: _storage_home(storage) >= 0 or is_shared(storage),
    )
    for owner, replacements in (torch.cuda, calls), (torch.Tensor, methods):
        for name, replacement in replacements.items():
            patch.setattr(owner, name, replacement)
