"""Older CuPy does not look in wheels, and version 12 needs even libraries that it never calls."""

import ctypes
import os
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

_NEVER_CALLED = [
    "cuda.so.1",
    "cublas.so.12",
    "cufft.so.11",
    "curand.so.10",
    "cusolver.so.11",
    "cusparse.so.12",
]
_FROM_WHEELS = ["cuda_runtime/lib/libcudart.so.12", "cuda_nvrtc/lib/libnvrtc.so.12"]


def _is_missing(name):
    try:
        return not ctypes.CDLL(f"lib{name}")
    except OSError:
        return True


def provide():
    for folder in sys.path:
        for name in _FROM_WHEELS:
            if (library := Path(folder, "nvidia", name)).exists():
                ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    if not any(it.version.startswith("12.") for it in metadata.distributions(name="cupy-cuda12x")):
        return
    # Their functions are then looked for only when they are called.
    sys.setdlopenflags(os.RTLD_LAZY)
    with tempfile.TemporaryDirectory() as folder:
        for name in filter(_is_missing, _NEVER_CALLED):
            empty = ["-x", "c++", "/dev/null", f"-Wl,-soname,lib{name}"]
            subprocess.run(["g++", "-shared", *empty, "-o", f"{folder}/{name}"], check=True)
            ctypes.CDLL(f"{folder}/{name}", ctypes.RTLD_GLOBAL)
