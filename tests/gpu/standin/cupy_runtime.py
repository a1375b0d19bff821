"""Sends CuPy's calls of CUDA's runtime to the stand-in's.

From version 13 CuPy links the runtime statically, so there is no library to swap. Instead each
function of its copy is made to start with a jump. That needs the symbols that CuPy's wheels keep,
which is why the tests pin its versions. CuPy's own bindings run unchanged.
"""

import ctypes
import mmap
import platform
import struct
import sys

from gpu.standin.build import symbols

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int


def install(controls):
    path = sys.modules["cupy_backends.cuda.api.runtime"].__file__
    offsets = symbols(path)
    base = _address(ctypes.CDLL(path).PyInit_runtime) - offsets["PyInit_runtime"]
    for name, offset in offsets.items():
        if name.startswith("cuda") and hasattr(controls.runtime, name):
            _write_code(base + offset, _jump_to(_address(getattr(controls.runtime, name))))


def _address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def _jump_to(address):
    assert platform.machine() == "x86_64", "the stand-in for CUDA needs x86-64"
    # jmp [rip], and then the address that it reads.
    return b"\xff\x25\0\0\0\0" + struct.pack("<Q", address)


def _write_code(address, code):
    pages = address - address % mmap.PAGESIZE, address % mmap.PAGESIZE + len(code)
    assert _mprotect(*pages, mmap.PROT_READ | mmap.PROT_WRITE) == 0
    ctypes.memmove(address, code, len(code))
    assert _mprotect(*pages, mmap.PROT_READ | mmap.PROT_EXEC) == 0
