"""Caps on memory and time that hold even while native code has the GIL. Linux only."""

import contextlib
import faulthandler
import os
import signal

import psutil

# How many times slower an emulator is.
SLOWDOWN = int(os.environ.get("TREEPACK_SLOWDOWN", 1))


def cap_memory(growth):
    """For the rest of the process, an allocation that takes it past `growth` more bytes fails."""
    process = psutil.Process()
    limit = process.memory_info().vms + growth
    process.rlimit(psutil.RLIMIT_AS, (limit, limit))


@contextlib.contextmanager
def time_cap(seconds):
    """Ends the process with a traceback after that much CPU time, however busy the machine."""
    faulthandler.register(signal.SIGPROF, chain=True)
    signal.setitimer(signal.ITIMER_PROF, seconds * SLOWDOWN)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
