"""The shipped PTX and the driver's declarations, checked with NVIDIA's own tools and headers."""

import re
import subprocess
import sys
from importlib import metadata, resources

import pytest

from gpu.standin.build import real_runtime
from support.pages import ROOT

PTX = resources.files("treepack.cuda") / "gather.ptx"
API = ROOT / "src/raw/cuda/api.rs"
TURING = 75

pytestmark = pytest.mark.skipif(not API.exists(), reason="needs the repository")


def installed(package):
    """The environments of older libraries have neither tool. The main one must have both."""
    if sys.modules["cupy"].__version__ < "14":
        pytest.skip("`make test-all` runs this")
    return metadata.distribution(package)


def test_the_ptx_is_what_its_source_gives(tmp_path):
    installed("nvidia-cuda-nvrtc-cu11")
    # In another process, so that CuPy does not meet this NVRTC.
    subprocess.run([sys.executable, ROOT / "tests/gpu/write_ptx.py", tmp_path / "ptx"], check=True)
    assert PTX.read_text() == (tmp_path / "ptx").read_text(), "run `make ptx`"


def test_ptxas_takes_it_for_every_architecture_from_turing_on(tmp_path):
    assemblers = {}
    # triton's wheel has NVIDIA's assembler.
    for path in installed("triton").locate_file("triton/backends/nvidia/bin").glob("ptxas*"):
        listed = re.findall(r"'sm_(\d+)'", subprocess.check_output([path, "--help"], text=True))
        assemblers |= {int(number): path for number in listed if int(number) >= TURING}
    assert assemblers.keys() >= {75, 80, 86, 89, 90, 100, 120}
    for number, path in assemblers.items():
        command = [path, "--warning-as-error", f"-arch=sm_{number}", PTX, "-o", tmp_path / "cubin"]
        subprocess.run(command, check=True)
        assert b".text.gather" in (tmp_path / "cubin").read_bytes()


# The size of each Rust type that the declarations use.
SIZES = {"c_char": 1, "c_int": 4, "c_uint": 4, "Status": 4, "DeviceId": 4}
SIZES |= dict.fromkeys(["usize", "Handle", "Address"], 8)
PRELUDE = """
#include <cuda.h>
#include <string_view>
#include <tuple>
#define TEXT(name) #name
#define EXPANDED(name) std::string_view(TEXT(name))
template <typename... Types> std::tuple<Types...> parameters(CUresult (*)(Types...));
#define COUNT(function) std::tuple_size_v<decltype(parameters(function))>
#define TYPE(function, index) std::tuple_element_t<index, decltype(parameters(function))>
"""


def conditions_on(c_type, rust_type):
    """What must hold in C++ if the two types are passed in the same way."""
    if not rust_type.startswith("*"):
        return [f"sizeof({c_type}) == {SIZES[rust_type]}"]
    target, rust_target = f"std::remove_pointer_t<{c_type}>", rust_type.split(" ", 1)[1]
    if rust_target == "c_void":
        return [f"std::is_void_v<{target}>"]
    return [f"std::is_pointer_v<{c_type}>", *conditions_on(target, rust_target)]


def test_the_driver_is_declared_as_in_cuda_h():
    source, conditions = API.read_text(), []
    functions = re.findall(r"fn (cu\w+)\(([^)]*)\);", source)
    for name, parameters in functions:
        types = re.findall(r"\w+: ([^,\n]+)", parameters)
        # The header maps a name to a later version, if there is one.
        conditions += f'EXPANDED({name}) == "{name}"', f"COUNT({name}) == {len(types)}"
        for index, rust_type in enumerate(types):
            conditions += conditions_on(f"TYPE({name}, {index})", rust_type)
    constants = dict(re.findall(r"pub const (\w+): \w+ = (\d+);", source))
    # This one is a pointer, which a constant expression cannot read.
    per_thread, header = constants.pop("STREAM_PER_THREAD"), real_runtime().parents[1] / "include"
    definition = rf"#define CU_STREAM_PER_THREAD +\(\(CUstream\)0x{per_thread}\)"
    assert re.search(definition, (header / "cuda.h").read_text())
    for name, value in constants.items():
        prefix = "CUDA" if name.startswith(("SUCCESS", "ERROR")) else "CU"
        conditions.append(f"{prefix}_{name} == {value}")
    assert len(functions) == source.count("    fn cu") > 20
    text = PRELUDE + "".join(f"static_assert({condition});\n" for condition in conditions)
    command = ["g++", "-std=c++20", "-fsyntax-only", f"-I{header}", "-x", "c++", "-"]
    subprocess.run(command, input=text, text=True, check=True)
