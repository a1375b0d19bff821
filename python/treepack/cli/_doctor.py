"""`treepack doctor`: check the installation, the optional libraries and the GPUs."""

from __future__ import annotations

import argparse
import importlib
import platform
import shutil
import sys
from collections.abc import Iterator
from importlib import metadata, util
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np

import treepack
from treepack.cli import _terminal

SUMMARY = "check this installation, and say how to fix what is missing"

# Each optional library, with what treepack uses it for and the pip extra that installs it.
_EXTRAS = {
    "msgpack": ("treepack.msgpack and convert", "msgpack"),
    "safetensors": ("convert", "convert"),
    "ml_dtypes": ("bfloat16 and float8 arrays", "convert"),
    "pyarrow": ("Ragged to and from Arrow", "arrow"),
    "torch": ("tensors and DataLoader", "torch"),
    "spacy": ("Doc, Span and Token", "spacy"),
}
_CUPY_FIX = "pip install 'treepack[cuda13]', or 'treepack[cuda12]' if nvidia-smi shows CUDA 12"
_DRIVER_FIX = "install or update the NVIDIA driver; start a container with --gpus all"
_GPU_FIX = "see with nvidia-smi whether it is full or in exclusive use"
_REPORT_FIX = "reinstall treepack; if this stays, report it with this output"


class Finding(NamedTuple):
    # "missing" means that an optional component is absent, and "FAILED" that one is broken.
    state: Literal["ok", "missing", "FAILED"]
    subject: str
    detail: str
    fix: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", action="store_true", help="fail unless a GPU round trip works")


def run(arguments: argparse.Namespace) -> int:
    findings = []
    for check in (_versions, _codec, _shared_memory, _extras, _cuda, _torch_cuda):
        for finding in check():
            findings.append(finding)
            line = f"{finding.state:<9}{finding.subject:<15}{finding.detail}"
            print(_terminal.printable(line), flush=True)
            if finding.fix:
                print(f"{'':<24}fix: {finding.fix}", flush=True)
    failed = any(finding.state == "FAILED" for finding in findings)
    has_gpu = any(finding.subject.startswith("GPU ") for finding in findings)
    return _terminal.BAD_CONTENT if failed or (arguments.gpu and not has_gpu) else _terminal.OK


def _versions() -> Iterator[Finding]:
    yield Finding("ok", "treepack", treepack.__version__)
    yield Finding("ok", "Python", f"{platform.python_version()} on {platform.platform()}")
    yield Finding("ok", "NumPy", np.__version__)


def _codec() -> Iterator[Finding]:
    rows = _test_arrays()
    try:
        _check_equal(rows, treepack.unpack(treepack.pack(rows, checksum=True, compress="zstd")))
    except Exception as error:
        yield Finding("FAILED", "codec", _cause(error), _REPORT_FIX)
    else:
        yield Finding("ok", "codec", "round trip")


def _shared_memory() -> Iterator[Finding]:
    if sys.platform != "linux":
        yield Finding("missing", "shared memory", "Linux only", "use pack, or write and read")
        return
    rows = _test_arrays()
    try:
        with treepack.Channel() as channel:
            channel.put(rows, timeout=10)
            _check_equal(rows, channel.get(timeout=10))
    except Exception as error:
        fix = "allow memfd_create and mount /proc; check the limits on memory and open files"
        yield Finding("FAILED", "shared memory", _cause(error), fix)
    else:
        yield Finding("ok", "shared memory", "round trip through a Channel")


def _extras() -> Iterator[Finding]:
    for name, (purpose, extra) in _EXTRAS.items():
        if util.find_spec(name):
            yield Finding("ok", name, _version(name))
        else:
            yield Finding("missing", name, f"for {purpose}", f"pip install 'treepack[{extra}]'")


def _cuda() -> Iterator[Finding]:
    if not util.find_spec("cupy"):
        yield Finding("missing", "CuPy", "for arrays on a GPU, other than tensors", _CUPY_FIX)
        return
    try:
        cupy = importlib.import_module("cupy")
    except Exception as error:
        yield Finding("FAILED", "CuPy", _cause(error), f"uninstall every CuPy, then {_CUPY_FIX}")
        return
    yield Finding("ok", "CuPy", cupy.__version__)
    driver, devices = _driver(cupy)
    yield driver
    yield _nvrtc(cupy, devices)
    for device in range(devices):
        yield _gpu(cupy, device)


def _driver(cupy: ModuleType) -> tuple[Finding, int]:
    """The finding for the CUDA driver, and the number of devices."""
    runtime, version = cupy.cuda.runtime, 0
    try:
        version = runtime.driverGetVersion()
        devices = runtime.getDeviceCount()
    except Exception as error:
        if not version:
            return Finding("missing", "CUDA driver", "none found", _DRIVER_FIX), 0
        detail = f"{_cuda_version(version)}, but {_cause(error)}"
        if "NoDevice" in detail:
            return Finding("missing", "CUDA driver", detail, "check CUDA_VISIBLE_DEVICES"), 0
        return Finding("FAILED", "CUDA driver", detail, f"{_DRIVER_FIX}; or {_CUPY_FIX}"), 0
    detail = f"{_cuda_version(version)}, {_terminal.counted(devices, 'device')}"
    return Finding("ok", "CUDA driver", detail), devices


def _nvrtc(cupy: ModuleType, devices: int) -> Finding:
    """Check CUDA's runtime compiler. Given a device, compile a kernel to check its headers too."""
    try:
        nvrtc = importlib.import_module("cupy_backends.cuda.libs.nvrtc")
        version = "{}.{}".format(*nvrtc.getVersion())
        if devices:
            cupy.RawKernel('extern "C" __global__ void probe() {}', "probe").compile()
    except Exception as error:
        suffix = "-cu12" if cupy.cuda.runtime.runtimeGetVersion() < 13000 else ""
        fix = f"pip install nvidia-cuda-nvrtc{suffix} nvidia-cuda-runtime{suffix}"
        return Finding(
            "missing",
            "NVRTC",
            f"packing many small arrays is slower without it: {_cause(error)}",
            fix,
        )
    return Finding("ok", "NVRTC", version)


def _gpu(cupy: ModuleType, device: int) -> Finding:
    rows = _test_arrays()
    try:
        name = cupy.cuda.runtime.getDeviceProperties(device)["name"].decode()
        uploaded = treepack.unpack(treepack.pack(rows), device=f"cuda:{device}")
        _check_equal(rows, [row.get() for row in uploaded])
        _check_equal(rows, treepack.unpack(treepack.pack(uploaded)))
    except Exception as error:
        return Finding("FAILED", f"GPU {device}", _cause(error), _GPU_FIX)
    return Finding("ok", f"GPU {device}", f"round trip on {name}")


def _torch_cuda() -> Iterator[Finding]:
    """Check torch on each GPU. Importing torch takes seconds, so first look for a GPU driver."""
    if not (util.find_spec("torch") and ("torch" in sys.modules or shutil.which("nvidia-smi"))):
        return
    rows = _test_arrays()
    try:
        torch = importlib.import_module("torch")
        frame = treepack.pack(list(map(torch.from_numpy, rows)))
        for device in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
            uploaded = treepack.unpack(frame, device=f"cuda:{device}")
            _check_equal(rows, [row.cpu().numpy() for row in uploaded])
            _check_equal(rows, treepack.unpack(treepack.pack(uploaded)))
            yield Finding("ok", f"GPU {device}", "round trip of torch's tensors")
    except Exception as error:
        yield Finding("FAILED", "torch", _cause(error), _GPU_FIX)


def _test_arrays() -> list[Any]:
    return [np.arange(length, dtype=np.int32) for length in (*range(100), 100_000)]


def _check_equal(sent: list[Any], received: list[Any]) -> None:
    if len(sent) != len(received) or not all(map(np.array_equal, sent, received)):
        raise ValueError("the round trip changed the values")


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "unknown version"


def _cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _cause(error: Exception) -> str:
    """The first line of text in the error's message. CuPy's messages can be pages long."""
    lines = (line.strip() for line in str(error).splitlines())
    return next((line for line in lines if line.strip("= ")), type(error).__name__)[:200]
