"""The gather kernel's own source, compiled by g++ with every access checked and recorded."""

import ctypes
import functools
import subprocess
import tempfile
from importlib import resources
from pathlib import Path

import numpy as np

from gpu.standin.machine import Access

# The grain of CuPy's pool, and of the record of accesses.
_GRAIN = 512
_FAULTS = None, "an access out of bounds", "a misaligned access"


@functools.cache
def _library():
    here = Path(__file__).parent
    kernel = resources.files("treepack._libraries.cupy") / "gather.cu"
    with tempfile.TemporaryDirectory() as folder:
        compiler = functools.partial(subprocess.run, cwd=folder, check=True)
        # The flag makes each load and store call a hook. twin.cc has the hooks, not the sanitizer.
        watched = ["-fsanitize=thread", "-include", here / "twin.h", "-x", "c++", kernel]
        compiler(["g++", "-O2", "-fPIC", "-c", *watched, "-o", "kernel.o"])
        compiler(["g++", "-O2", "-fPIC", "-shared", here / "twin.cc", "kernel.o", "-o", "twin.so"])
        # It keeps its state in globals, so it must hold the GIL.
        return ctypes.PyDLL(f"{folder}/twin.so")


def gather(blocks, threads, table, buffer, memory):
    """Run the kernel within `memory`, a list of (start, size). Returns its fault and accesses."""
    starts, sizes = np.array(memory).T
    # A byte for each grain, 1 if read and 2 if written, and a spare one after each allocation.
    firsts = np.cumsum([0, *(-(-sizes // _GRAIN) + 1)])
    marks = np.zeros(firsts[-1], np.uint8)
    ranges = np.column_stack([starts, sizes, marks.ctypes.data + firsts[:-1]])
    arguments = blocks, threads, table, buffer, len(ranges), ranges.ctypes.data
    fault = _library().launch(*map(ctypes.c_uint64, arguments))
    accesses = []
    for bit, writes in (1, False), (2, True):
        edges = np.flatnonzero(np.diff(marks & bit, prepend=0))
        owners = firsts.searchsorted(edges, "right") - 1
        addresses = starts[owners] + (edges - firsts[owners]) * _GRAIN
        accesses += [Access(low, high, writes) for low, high in addresses.reshape(-1, 2).tolist()]
    return _FAULTS[fault], accesses
