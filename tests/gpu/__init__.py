"""One suite for a GPU and for the stand-in, chosen here, before anything imports CuPy.

TREEPACK_TEST_GPU=hardware or =standin overrides the choice. A child process makes the same one.
"""

import ctypes
import os

from gpu import standin

# Whose device arrays the tests use. An environment for an older CuPy has no torch.
LIBRARIES = os.environ.get("TREEPACK_TEST_LIBRARIES", "cupy,torch").split(",")


def _choose():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "standin"
    return "standin" if driver.cuInit(0) else "hardware"


# Streams that share a queue in the hardware would wait for each other when a test holds one.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
_choice = os.environ.get("TREEPACK_TEST_GPU") or _choose()
# The stand-in's state, or None on hardware.
STANDIN = {"hardware": lambda: None, "standin": standin.install}[_choice]()
