"""Compiles the stand-in's libraries against the installed CUDA headers, once for each version."""

import fcntl
import hashlib
import re
import subprocess
import sys
from importlib import util
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
# Where the wheels of CUDA 13 and of CUDA 12 put the runtime.
_RUNTIME_FOLDERS = "nvidia/cu13", "nvidia/cuda_runtime"
_NVML_FUNCTIONS = [
    "nvmlDeviceGetGpuFabricInfoV",
    "nvmlDeviceGetNvLinkRemoteDeviceType",
    "nvmlDeviceGetNvLinkRemotePciInfo_v2",
    "nvmlSystemGetCudaDriverVersion_v2",
]
# CuPy 12 is linked to these, and the tests never call them.
EMPTY_LIBRARIES = [
    "libcublas.so.12",
    "libcufft.so.11",
    "libcurand.so.10",
    "libcusolver.so.11",
    "libcusparse.so.12",
]


def real_runtime():
    """The path of the real libcudart."""
    for site in sys.path:
        for folder in _RUNTIME_FOLDERS:
            for library in Path(site, folder).glob("lib/libcudart.so.*"):
                return library
    raise RuntimeError("the stand-in for CUDA needs the wheel nvidia-cuda-runtime")


def kernel_source():
    return Path(util.find_spec("treepack").origin).parent / "cuda/gather.cu"


def symbols(library, *options):
    """The address of each function that `library` defines."""
    listing = subprocess.check_output(["nm", "--defined-only", *options, library], text=True)
    found = re.findall(r"^(\w+) [tT] (\w+)(?:@.*)?$", listing, re.MULTILINE)
    return {name: int(address, 16) for address, name in found}


def libraries():
    """The folder that has the libraries."""
    runtime = real_runtime().resolve()
    sources = [Path(__file__), *sorted(HERE.rglob("*.cc")), *sorted(HERE.rglob("*.h"))]
    sources += kernel_source(), runtime.parents[1] / "include/cuda.h"
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    folder = ROOT / "build/standin" / digest[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            _build(folder, runtime)
            (folder / "complete").touch()
    return folder


def _build(folder, runtime):
    headers = runtime.parents[1] / "include"

    def compile(output, text, *options):
        command = ["g++", "-std=c++20", "-O2", "-fPIC", f"-I{HERE}/runtime", f"-I{headers}"]
        command += "-o", output, "-x", "c++", "-", "-x", "none", *options
        subprocess.run(command, input=text, text=True, cwd=folder, check=True)

    def link(name, text="", *options):
        compile(name, text, "-shared", f"-Wl,-soname,{name},-Bsymbolic", *options)

    def link_with_stubs(name, sources, functions, *options):
        compile("written.o", "".join(f'#include "{path}"\n' for path in sources), "-c")
        missing = sorted(set(functions) - set(symbols(folder / "written.o")))
        stubs = (f'int {name}() {{ return standin_not_modelled("{name}"); }}' for name in missing)
        text = "\n".join(['extern "C" { int standin_not_modelled(const char*);', *stubs, "}"])
        link(name, text, "-O0", "written.o", *options)

    header = (headers / "cuda.h").read_text()
    declared = re.findall(r"CUresult CUDAAPI (cu\w+)", header)
    renamed = re.findall(r"#\s*define cu\w+ +(?:\w+\()?(cu\w+)", header)
    link_with_stubs("libcuda.so.1", sorted(HERE.glob("driver/*.cc")), declared + renamed, "-ldl")

    # torch asks for each function under a symbol version, which is the library's name.
    (folder / "versions").write_text(f"{runtime.name} {{ global: *; }};")
    options = "libcuda.so.1", "-ldl", "-Wl,--version-script=versions"
    link_with_stubs(runtime.name, [HERE / "runtime/runtime.cc"], symbols(runtime, "-D"), *options)
    link_with_stubs("libnvidia-ml.so.1", [HERE / "runtime/nvml.cc"], _NVML_FUNCTIONS)
    for name in EMPTY_LIBRARIES:
        link(name)

    kernels = re.findall(r"__global__ void (?:__\w+\(.*?\) )?(\w+)", kernel_source().read_text())
    text = f'#include "{HERE}/kernel/twin.h"\n#include "{kernel_source()}"\n'
    text += "".join(f"EXPORT_TWIN({name})\n" for name in kernels)
    hooks = "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"
    compile("twins.o", text, "-c", "-fno-strict-aliasing", "-fno-tree-vectorize", *hooks)
    link("libtwins.so", "", "twins.o", "libcuda.so.1")
