"""One suite for a GPU and for the stand-in, chosen here, before anything imports CuPy.

TREEPACK_TEST_GPU=hardware or =standin overrides the choice. A child process makes the same one.
"""

import os

from cupy_backends.cuda.api import runtime

from gpu import standin


def _choose():
    try:
        runtime.getDeviceCount()
    except runtime.CUDARuntimeError:
        return "standin"
    return "hardware"


# Streams that share a queue in the hardware would wait for each other when a test holds one.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
_choice = os.environ.get("TREEPACK_TEST_GPU") or _choose()
# The stand-in's state, or None on hardware.
STANDIN = {"hardware": lambda: None, "standin": standin.install}[_choice]()
