"""`make ptx`: compiles the gather kernel to the PTX that ships, and writes it to the given path.

A driver refuses PTX that is newer than itself, so this uses the NVRTC of CUDA 11.8.
"""

import ctypes
import sys
from ctypes import byref, c_char_p, c_size_t, c_void_p
from importlib import metadata
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "python/treepack/cuda/gather.cu"
# The driver compiles the PTX for this architecture or any later one.
OPTIONS = b"--gpu-architecture=compute_52", b"--std=c++17"


def compile_to_ptx(source):
    folder = metadata.distribution("nvidia-cuda-nvrtc-cu11").locate_file("nvidia/cuda_nvrtc/lib")
    ctypes.CDLL(folder / "libnvrtc-builtins.so.11.8")
    nvrtc, program = ctypes.CDLL(folder / "libnvrtc.so.11.2"), c_void_p()

    def read(what):
        size = c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value

    failed = nvrtc.nvrtcCreateProgram(byref(program), source, b"gather.cu", 0, None, None)
    if failed or nvrtc.nvrtcCompileProgram(program, 2, (c_char_p * 2)(*OPTIONS)):
        sys.exit(f"NVRTC failed: {read('ProgramLog').decode()}")
    return read("PTX").rstrip() + b"\n"


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(compile_to_ptx(SOURCE.read_bytes()))
