import gc

import cupy
import pytest

import treepack.cuda
from gpu import LIBRARIES, STANDIN, device
from gpu.device import KB
from treepack._arrays import cuda as _runtime
from treepack._libraries.cupy import _gather

collect_ignore = [] if "torch" in LIBRARIES else ["test_spacy.py", "test_torch.py"]


def pytest_generate_tests(metafunc):
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    if "each_library" in marks and "cupy_only" not in marks:
        is_out_of_reach = "breaks_cupy" in marks and not STANDIN
        metafunc.parametrize("library", ["cupy"] if is_out_of_reach else LIBRARIES, indirect=True)


def pytest_terminal_summary(terminalreporter):
    if STANDIN:
        terminalreporter.line(
            f"CUDA: the stand-in runtime, not a GPU, under CuPy {cupy.__version__}"
        )
    else:
        terminalreporter.line(f"CUDA: {cupy.cuda.runtime.getDeviceProperties(0)['name'].decode()}")


@pytest.fixture(autouse=True)
def library(request):
    name = getattr(request, "param", "cupy")
    with pytest.MonkeyPatch.context() as patch:
        if name == "torch":
            from gpu import tensors

            tensors.use(patch, alone=not request.node.get_closest_marker("beside_cupy"))
            patch.setattr(device, "TENSORS", tensors)
        yield name
        # What a runtime has pinned, it must unpin.
        gc.collect()
        treepack.cuda.configure(pinned_bytes=0)
        treepack.cuda.configure()


@pytest.fixture(autouse=True)
def clean_device(library):
    """Each test starts with the default budget, and must leave no race or bad access behind."""
    yield
    STANDIN.wait_for_all() if STANDIN else cupy.cuda.runtime.deviceSynchronize()
    cupy.get_default_memory_pool().free_all_blocks()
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
