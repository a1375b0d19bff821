"""Peak resident memory, which sees Rust's allocations as well as Python's. Linux only."""

import ctypes
import gc
import sys
from pathlib import Path

import pytest

MB = 10**6

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def peak_growth(call):
    """How many bytes the process grows by, at its largest, while `call` runs."""
    gc.collect()
    # Freed memory that the allocator has kept would hide the growth.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _peak()
    result = call()
    growth = _peak() - before
    del result
    return growth


def _peak():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024
