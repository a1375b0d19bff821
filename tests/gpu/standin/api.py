"""The calls of CUDA's runtime and driver that CuPy makes, under CuPy's names for them."""

import ctypes

from cupy_backends.cuda.api import runtime

from gpu.standin import twin
from gpu.standin.machine import DEVICE, PAGEABLE, PINNED, Access

_NOT_READY, _INVALID_DEVICE = 600, 101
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
        pass

    def driverGetVersion(self):
        return 13000

    def getDeviceCount(self):
        return self.machine.devices

    def getDevice(self):
        return self.machine.device

    def setDevice(self, device):
        if not 0 <= device < self.machine.devices:
            raise runtime.CUDARuntimeError(_INVALID_DEVICE)
        self.machine.device = device

    def deviceGetAttribute(self, attribute, device):
        return _COMPUTE_CAPABILITY.get(attribute, 0)

    def deviceSynchronize(self):
        self.machine.counts["waits"] += 1
        self.machine.wait_for_all()

    def memGetInfo(self):
        return 1 << 33, 1 << 33

    def malloc(self, size):
        self.machine.counts["device allocations"] += 1
        return self.machine.allocate(size, DEVICE)

    def hostAlloc(self, size, flags):
        self.machine.counts["pinned allocations"] += 1
        return self.machine.allocate(size, PINNED)

    def free(self, address):
        self.machine.counts["waits"] += 1
        self.machine.free(address)

    def freeHost(self, address):
        self.free(address)

    def pointerGetMemoryType(self, address):
        found = self.machine.find(address)
        return found.kind if found else PAGEABLE

    def pointerGetAttributes(self, address):
        found = self.machine.find(address)
        device, kind = (found.device, found.kind) if found else (-2, PAGEABLE)
        return runtime.PointerAttributes(device, address, address, kind)

    def streamCreateWithPriority(self, flags, priority):
        return self.machine.new_stream(blocking=not flags & runtime.streamNonBlocking)

    def streamDestroy(self, stream):
        """Its queued work still runs."""

    def streamIsCapturing(self, stream):
        return False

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
        event = next(self.machine.handles)
        self.machine.events[event] = self.machine.device, None
        return event

    def eventDestroy(self, event):
        del self.machine.events[event]

    def eventRecord(self, event, stream):
        device, _ = self.machine.events[event]
        self.machine.require(device == self.machine.device, "an event of another device")
        self.machine.events[event] = device, self.machine.queue("event", stream)

    def eventQuery(self, event):
        return _status(self.machine.events[event][1])

    def eventSynchronize(self, event):
        self.machine.counts["waits"] += 1
        self.machine.wait(self.machine.events[event][1])

    def memsetAsync(self, address, value, size, stream):
        def run():
            ctypes.memset(address, value, size)
            return [Access(address, address + size, writes=True)]

        if _check_range(self.machine, address, size, on_device=True):
            self.machine.queue("memset", stream, run)

    def memcpyAsync(self, target, source, size, direction, stream):
        machine = self.machine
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
            memory = machine.ranges(DEVICE, device)
            fault, accesses = twin.gather(blocks, threads, table, buffer, memory)
            machine.require(fault is None, f"the kernel made {fault}")
            return accesses

        machine.queue("kernel", stream, run)
