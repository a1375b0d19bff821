"""One suite for a GPU and for the stand-in, chosen here, before anything imports CuPy or torch.

TREEPACK_TEST_GPU=hardware or =standin overrides the choice. A child process makes the same one.
"""

import os
import sys

from gpu import standin

# Whose device arrays the tests use. An environment for an older CuPy has no torch.
LIBRARIES = os.environ.get("TREEPACK_TEST_LIBRARIES", "cupy,torch").split(",")


def _choose():
    if standin.FOLDER_VARIABLE in os.environ:
        return "standin"
    import subprocess

    # In another process: a real driver that finds no GPU would stay loaded in the stand-in's place.
    probe = "import ctypes; raise SystemExit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"
    failed = subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode
    return "standin" if failed else "hardware"


# Streams that share a queue in the hardware would wait for each other when a test holds one.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
_choice = os.environ.get("TREEPACK_TEST_GPU") or _choose()
# The stand-in's controls, or None on hardware.
STANDIN = {"hardware": lambda: None, "standin": standin.install}[_choice]()
