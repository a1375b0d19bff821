"""CUDA without a GPU: a driver, a runtime and NVML, under the real torch, CuPy and treepack.

| Part | What |
|---|---|
| `driver/` | libcuda: two devices, their memory and streams, and the race detector |
| `runtime/` | libcudart, on top of that driver, and NVML |
| `kernel/` | What treepack's kernel needs to compile for the host |
| `controls.py` | What tests may ask and change |
| `cupy_runtime.py`, `torch_kernels.py` | What each library needs besides |

Queued work runs as late as CUDA allows, and the host crashes if it touches device memory. A
function of CUDA that is not written here is reported by name as a fault.
"""

import atexit
import ctypes
import functools
import importlib
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from gpu.standin.controls import Controls

# A process that inherits the first of these loads the stand-in when it starts.
FOLDER_VARIABLE, FAULTS_VARIABLE = "TREEPACK_STANDIN_FOLDER", "TREEPACK_STANDIN_FAULTS"
_ADAPTERS = {"cupy_backends.cuda.api.runtime": "cupy_runtime", "torch": "torch_kernels"}


@functools.cache
def install():
    """Put the stand-in under this process and the Python processes that it starts."""
    assert not _ADAPTERS.keys() & sys.modules.keys(), "a library has already loaded the real CUDA"
    if FOLDER_VARIABLE not in os.environ:
        _set_up_environment()
    folder = Path(os.environ[FOLDER_VARIABLE])
    # The loader takes a library that it already has for any later request of the same name.
    driver = ctypes.CDLL(folder / "libcuda.so.1", ctypes.RTLD_GLOBAL)
    runtime = ctypes.CDLL(next(folder.glob("libcudart.so.*")), ctypes.RTLD_GLOBAL)
    for name in "libnvidia-ml.so.1", "libtwins.so":
        ctypes.CDLL(folder / name, ctypes.RTLD_GLOBAL)
    _prepare_old_cupy()
    controls = Controls(driver, runtime, Path(os.environ[FAULTS_VARIABLE]))
    sys.meta_path.insert(0, _AdaptAfterImport(controls))
    return controls


def _set_up_environment():
    import tempfile

    from gpu.standin import build

    descriptor, faults = tempfile.mkstemp(prefix="treepack-cuda-faults-")
    os.close(descriptor)
    owner = os.getpid()
    atexit.register(lambda: os.getpid() == owner and os.unlink(faults))
    paths = [build.HERE / "site", build.ROOT / "tests", os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    os.environ[FOLDER_VARIABLE], os.environ[FAULTS_VARIABLE] = str(build.libraries()), faults


def _prepare_old_cupy():
    """Older CuPy does not look in wheels, and version 12 needs libraries that it never calls."""
    for site in map(Path, sys.path):
        if any(site.glob("cupy_cuda12x-*")):
            for library in site.glob("nvidia/cuda_nvrtc/lib/libnvrtc.so.12"):
                ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        if any(site.glob("cupy_cuda12x-12.*")):
            from gpu.standin.build import EMPTY_LIBRARIES

            # Their functions are then looked for only when they are called.
            sys.setdlopenflags(os.RTLD_LAZY)
            for name in EMPTY_LIBRARIES:
                ctypes.CDLL(Path(os.environ[FOLDER_VARIABLE], name), ctypes.RTLD_GLOBAL)


class _AdaptAfterImport:
    """Calls an adapter when its library has been imported, so that the stand-in imports none."""

    def __init__(self, controls):
        self._controls = controls

    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in _ADAPTERS else None
        if spec:
            spec.loader.exec_module = functools.partial(self._load, spec.loader.exec_module)
        return spec

    def _load(self, execute, module):
        execute(module)
        adapter = importlib.import_module(f"{__name__}.{_ADAPTERS[module.__name__]}")
        adapter.install(self._controls)
