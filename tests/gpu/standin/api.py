"""The calls of CUDA's runtime and driver that CuPy makes, under CuPy's names for them."""

import ctypes
import os

from cupy_backends.cuda.api import runtime

from gpu.standin import twin
from gpu.standin.machine import DEVICE, LEGACY, PAGEABLE, PINNED, Access

_INVALID_VALUE, _NOT_INITIALISED, _INVALID_DEVICE, _NOT_READY = 1, 3, 101, 600
_ALREADY_REGISTERED, _NOT_REGISTERED, _WOULD_JOIN_A_CAPTURE = 712, 713, 906
# The attributes for the major and minor number, which CuPy names only once it is imported.
_COMPUTE_CAPABILITY = {75: 9, 76: 0}
_DIRECTIONS = {
    runtime.memcpyHostToDevice: (False, True),
    runtime.memcpyDeviceToHost: (True, False),
    runtime.memcpyDeviceToDevice: (True, True),
}


class Runtime:
    def __init__(self, machine):
        self.machine = machine

    def _ensure_context(self):
        self.machine.need_context()

    def driverGetVersion(self):
        return 13000

    def getDeviceCount(self):
        return self.machine.devices

    def getDevice(self):
        if os.getpid() != self.machine.pid:
            raise runtime.CUDARuntimeError(_NOT_INITIALISED)
        return self.machine.device

    def setDevice(self, device):
        if not 0 <= device < self.machine.devices:
            raise runtime.CUDARuntimeError(_INVALID_DEVICE)
        self.machine.device = device

    def deviceGetAttribute(self, attribute, device):
        return _COMPUTE_CAPABILITY.get(attribute, 0)

    def deviceSynchronize(self):
        self.machine.counts["waits"] += 1
        self.machine.need_context()
        self.machine.wait_for_all(self.machine.device)

    def memGetInfo(self):
        return 1 << 33, 1 << 33

    def malloc(self, size):
        self.machine.counts["device allocations"] += 1
        return self.machine.allocate(size, DEVICE)

    def hostAlloc(self, size, flags):
        return self.machine.allocate(size, PINNED)

    def hostRegister(self, address, size, flags):
        self.machine.counts["registrations"] += 1
        self.machine.require(flags & 1, "memory was pinned for one device alone")
        if not self.machine.register(address, size):
            raise runtime.CUDARuntimeError(_ALREADY_REGISTERED)

    def hostUnregister(self, address):
        if self.machine.find(address) is None:
            raise runtime.CUDARuntimeError(_NOT_REGISTERED)
        self.free(address)

    def free(self, address):
        self.machine.counts["waits"] += 1
        self.machine.free(address)

    def freeHost(self, address):
        self.free(address)

    def pointerGetMemoryType(self, address):
        found = self.machine.find(address)
        return found.kind if found else PAGEABLE

    def pointerGetAttributes(self, address):
        self.machine.need_context()
        found = self.machine.find(address)
        device, kind = (found.device, found.kind) if found else (-2, PAGEABLE)
        return runtime.PointerAttributes(device, address, address, kind)

    def streamCreateWithPriority(self, flags, priority):
        return self.machine.new_stream(blocking=not flags & runtime.streamNonBlocking)

    def streamCreateWithFlags(self, flags):
        return self.streamCreateWithPriority(flags, 0)

    def streamCreate(self):
        return self.streamCreateWithPriority(0, 0)

    def streamDestroy(self, stream):
        """Its queued work still runs."""

    def streamIsCapturing(self, stream):
        machine = self.machine
        machine.need_context()
        if stream <= LEGACY and any(machine.stream(it).blocking for it in machine.capturing):
            raise runtime.CUDARuntimeError(_WOULD_JOIN_A_CAPTURE)
        return stream in machine.capturing

    def streamQuery(self, stream):
        return _status(self.machine.stream(stream).last)

    def streamSynchronize(self, stream):
        self.machine.counts["waits"] += 1
        found = self.machine.stream(stream)
        # The legacy stream's turn comes after the other blocking streams'.
        here = found.device == self.machine.device
        self.machine.wait(self.machine.queue("wait", stream) if here else found.last)

    def streamWaitEvent(self, stream, event):
        self.machine.queue("wait for an event", stream, after=self.machine.events[event][1])

    def eventCreateWithFlags(self, flags):
        self.machine.need_context()
        event = next(self.machine.handles)
        self.machine.events[event] = self.machine.device, None
        return event

    def eventDestroy(self, event):
        self.machine.need_context()
        del self.machine.events[event]

    def eventRecord(self, event, stream):
        device = self.machine.events[event][0]
        self.machine.require(device == self.machine.device, "an event of another device")
        self.machine.events[event] = device, self.machine.queue("event", stream)

    def eventQuery(self, event):
        return _status(self.machine.events[event][1])

    def eventSynchronize(self, event):
        self.machine.need_context()
        self.machine.counts["waits"] += 1
        self.machine.wait(self.machine.events[event][1])

    def memsetAsync(self, address, value, size, stream):
        def run():
            ctypes.memset(address, value, size)
            return [Access(address, address + size, writes=True)]

        if _check_range(self.machine, address, size, on_device=True):
            self.machine.queue("memset", stream, run)

    def memcpy(self, target, source, size, direction):
        self.memcpyAsync(target, source, size, direction, LEGACY)
        self.streamSynchronize(LEGACY)

    def memcpyAsync(self, target, source, size, direction, stream):
        machine = self.machine
        if _is_partly_pinned(machine, source, size) or _is_partly_pinned(machine, target, size):
            raise runtime.CUDARuntimeError(_INVALID_VALUE)
        machine.counts["transfers"] += 1
        from_device, to_device = _DIRECTIONS.get(direction, (None, None))
        valid = _check_range(machine, source, size, from_device)
        if not (_check_range(machine, target, size, to_device) and valid):
            return
        # CUDA reads a pageable source before it returns. It promises nothing for a pageable target.
        snapshot = None if machine.find(source) else ctypes.string_at(source, size)

        def run():
            ctypes.memmove(target, source if snapshot is None else snapshot, size)
            read = [Access(source, source + size, writes=False)] if snapshot is None else []
            return [*read, Access(target, target + size, writes=True)]

        machine.queue("copy", stream, run)


def _status(work):
    return 0 if work is None or work.done else _NOT_READY


def _is_partly_pinned(machine, address, size):
    return any(
        it.kind == PINNED and not it.start <= address <= it.start + it.size - size
        for it in machine.overlapping(address, size)
    )


def _check_range(machine, address, size, on_device):
    found = machine.find(address)
    kind = found.kind if found else PAGEABLE
    return (
        machine.require(on_device in (None, kind == DEVICE), "a copy in the wrong direction")
        and machine.require(kind != DEVICE or found.device == machine.device, "the wrong device")
        and machine.require(found is machine.find(address + size - 1), "a copy out of bounds")
    )


class Driver:
    """Loads what NVRTC compiled, and runs the host's twin of the same source in its place."""

    def __init__(self, machine):
        self.machine = machine
        self.modules = {}
        self.functions = {}

    def ctxGetCurrent(self):
        return 0 if self.machine.context is None else 1 + self.machine.context

    def ctxSetCurrent(self, context):
        self.machine.context = context - 1 if context else None

    def moduleLoadData(self, image):
        self.machine.require(image.startswith(b"\x7fELF"), "a module that is not a cubin")
        module = next(self.machine.handles)
        self.modules[module] = self.machine.device, image
        return module

    def moduleUnload(self, module):
        del self.modules[module]

    def moduleGetFunction(self, module, name):
        device, image = self.modules[module]
        self.machine.require(name.encode() in image, f"no kernel {name} in the module")
        function = next(self.machine.handles)
        self.functions[function] = device, name
        return function

    def launchKernel(self, function, blocks, gy, gz, threads, by, bz, shared, stream, values, _):
        machine = self.machine
        machine.counts["kernels"] += 1
        device, name = self.functions[function]
        machine.require(device == machine.device, "a kernel loaded on another device")
        machine.require((gy, gz, by, bz, shared) == (1, 1, 1, 1, 0), "a launch with no twin")
        if not machine.require(name == "gather", f"CuPy's own kernel {name} has no twin"):
            return
        pointers = (ctypes.c_void_p * 2).from_address(values)
        table, buffer = (ctypes.c_uint64.from_address(pointer).value for pointer in pointers)

        def run():
            memory = sorted(machine.ranges(DEVICE, device) + machine.ranges(PINNED))
            fault, accesses = twin.gather(blocks, threads, table, buffer, memory)
            machine.require(fault is None, f"the kernel made {fault}")
            return accesses

        machine.queue("kernel", stream, run)
