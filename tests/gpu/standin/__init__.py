"""A CUDA runtime without a GPU, under the real CuPy.

Device memory is host memory. Queued work runs as late as CUDA allows, only when something ordered
after it is waited for, so a missing wait gives wrong bytes every time. Arrays, pools, streams,
DLPack and NVRTC are CuPy's and NVIDIA's own.
"""

import os
import sys

from gpu.standin import libraries
from gpu.standin.hooks import replace_functions
from gpu.standin.machine import Machine


def install():
    """Put a machine of two devices under CuPy, for the rest of this process."""
    assert "cupy" not in sys.modules, "CuPy has already bound the real runtime"
    libraries.provide()
    from cupy_backends.cuda.api import driver, runtime

    from gpu.standin.api import Driver, Runtime

    # Every run then compiles the kernel with NVRTC.
    os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
    machine = Machine(devices=2)
    replace_functions(runtime, Runtime(machine), machine.faults)
    replace_functions(driver, Driver(machine), machine.faults)
    return machine
