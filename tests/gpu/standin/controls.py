"""What tests may ask of the stand-in, and change in it."""

import collections
import contextlib
import ctypes
import functools
from ctypes import c_double, c_int64, c_size_t

# In place of an error number: the process gets a Ctrl-C, and the call goes on.
INTERRUPT = -1


class Controls:
    def __init__(self, driver, runtime, faults):
        self.driver, self.runtime, self._faults = driver, runtime, faults

    def call(self, name, *arguments):
        """Call one of the driver's `standin_` functions. Plain integers are passed as pointers."""
        values = (c_size_t(value) if type(value) is int else value for value in arguments)
        if error := getattr(self.driver, f"standin_{name}")(*values):
            raise RuntimeError(f"CUDA error {error}")

    @property
    def faults(self):
        """The races, bad accesses and misused calls of this process and of its children."""
        return self._faults.read_text().splitlines()

    def take_faults(self):
        """Finish all queued work, and then return the faults and clear them."""
        self.call("wait_for_all")
        faults = self.faults
        self._faults.write_text("")
        return faults

    @property
    def counts(self):
        """Totals for this process.

        They are of "transfers", "pageable transfers", "waits", "launches", "registrations",
        "device allocations" and "injected errors", and of each driver function by its name.
        """
        totals = self._counters().items()
        return collections.Counter({name: n for name, n in totals if not _is_level(name)})

    def level(self, name):
        """One of "pinned bytes", "device bytes", "peak device bytes" and "live events"."""
        assert _is_level(name)
        return self._counters().get(name, 0)

    def reset_peak(self):
        self.set("peak device bytes", self.level("device bytes"))

    @property
    def own_seconds(self):
        """The time that has been spent inside the driver."""
        return self._counters()["own nanoseconds"] / 1e9

    @property
    def contexts(self):
        """The devices that have had a context, which takes hundreds of megabytes on a real one."""
        return {device for device in (0, 1) if self.counts[f"contexts on {device}"]}

    def set(self, name, value):
        """Change the "driver version", or whether the driver "skips work": copies and kernels."""
        self.call("set", name.encode(), c_int64(value))

    @contextlib.contextmanager
    def skipping_work(self):
        """Copies and kernels are checked and counted, but do not run."""
        self.call("wait_for_all")
        self.set("skips work", 1)
        try:
            yield
        finally:
            self.set("skips work", 0)

    def hold(self, stream, seconds):
        """Hold a stream until the returned function is called, or it is waited for that long."""
        number = c_size_t()
        self.call("hold", stream, c_double(seconds), ctypes.byref(number))
        return functools.partial(self.call, "release", number)

    @contextlib.contextmanager
    def failing(self, prefix, error, after=0, times=1 << 62):
        """Driver functions whose names have `prefix` return `error`, after `after` good calls.

        torch's and CuPy's calls end in the driver, so they fail too.
        """
        self.call("inject", prefix.encode(), ctypes.c_int(error), after, times)
        try:
            yield
        finally:
            self.call("end_injection")

    def _counters(self):
        text = ctypes.create_string_buffer(1 << 14)
        self.call("counters", text, len(text))
        pairs = (line.split("=") for line in text.value.decode().splitlines())
        return {name: int(count) for name, count in pairs if not name.startswith("standin_")}


def _is_level(name):
    return name.endswith((" bytes", " events", " nanoseconds"))
