import cupy
import pytest

import treepack.cuda
from gpu import STANDIN
from gpu.device import KB
from treepack._arrays import cuda as _runtime
from treepack.cuda import _gather


def pytest_terminal_summary(terminalreporter):
    if STANDIN:
        terminalreporter.line("CUDA: the stand-in runtime, not a GPU")
    else:
        terminalreporter.line(f"CUDA: {cupy.cuda.runtime.getDeviceProperties(0)['name'].decode()}")


@pytest.fixture(autouse=True)
def clean_device():
    """Each test starts with the default budget, and must leave no race or bad access behind."""
    yield
    cupy.cuda.runtime.deviceSynchronize()
    cupy.get_default_memory_pool().free_all_blocks()
    treepack.cuda.configure()
    if STANDIN:
        faults = set(STANDIN.faults)
        STANDIN.faults.clear()
        assert not faults


@pytest.fixture
def small_budget():
    """Two staging blocks of 64 KiB."""
    treepack.cuda.configure(pinned_bytes=128 * KB)


@pytest.fixture(params=["roomy", "small", "none"])
def any_budget(request):
    budget = {"roomy": 256 * KB * KB, "small": 128 * KB, "none": 0}[request.param]
    treepack.cuda.configure(pinned_bytes=budget)


@pytest.fixture
def fresh_warnings(monkeypatch):
    monkeypatch.setattr(_runtime, "_warned", set())


@pytest.fixture
def broken_compiler(monkeypatch, fresh_warnings):
    """NVRTC itself refuses the kernel, as it does when the toolkit's headers do not match."""
    compile_kernel = cupy.RawKernel

    def mismatched(code, name):
        return compile_kernel(f"#include <absent_header.h>\n{code}", name)

    monkeypatch.setattr(cupy, "RawKernel", mismatched)
    _gather.kernel_for.cache_clear()
    yield
    _gather.kernel_for.cache_clear()
