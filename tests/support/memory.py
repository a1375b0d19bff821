"""Peak resident memory, which sees Rust's allocations as well as Python's. Linux only."""

import ctypes
import gc
import sys
import sysconfig
from pathlib import Path

import pytest

FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
MB = 10**6
_PR_SET_THP_DISABLE = 41

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
not_on_windows = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such thing")


def peak_growth(call, *, huge_pages=False):
    """How many bytes the process grows by, at its largest, while `call` runs.

    With `huge_pages`, the kernel may at any moment fill in 2 MiB of a heap that nobody asked for.
    """
    libc = ctypes.CDLL(None)
    gc.collect()
    libc.prctl(_PR_SET_THP_DISABLE, not huge_pages, 0, 0, 0)
    try:
        # Freed memory that the allocator has kept would hide the growth.
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _peak()
        result = call()
        growth = _peak() - before
        del result
        return growth
    finally:
        libc.prctl(_PR_SET_THP_DISABLE, 0, 0, 0, 0)


def _peak():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024
