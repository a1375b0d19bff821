import gc
from importlib import import_module

import cupy
import pytest

import treepack.cuda
from gpu import LIBRARIES, STANDIN, device
from gpu.device import KB
from treepack._arrays import cuda as _runtime
from treepack.cuda._kernel import kernel_for

collect_ignore = (
    []
    if "torch" in LIBRARIES
    else ["test_spacy.py", "test_torch.py", "test_torch_allocators.py", "test_torch_types.py"]
)


def pytest_generate_tests(metafunc):
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    if "each_library" in marks and "cupy_only" not in marks:
        metafunc.parametrize("library", LIBRARIES, indirect=True)


def pytest_collection_finish():
    # Each test ends with a collection, which need not scan all that has been imported.
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    versions = ", ".join(f"{each} {import_module(each).__version__}" for each in LIBRARIES)
    terminalreporter.line(f"CUDA: {name}{', not a GPU' * bool(STANDIN)}, under {versions}")


@pytest.fixture(autouse=True)
def library(request):
    name = getattr(request, "param", "cupy")
    with pytest.MonkeyPatch.context() as patch:
        if name == "torch":
            from gpu import tensors

            tensors.use(patch, alone=not request.node.get_closest_marker("beside_cupy"))
            patch.setattr(device, "TENSORS", tensors)
        yield name
        gc.collect()
        device.settle()
        treepack.cuda.configure(pinned_bytes=0)
        treepack.cuda.configure()


@pytest.fixture(autouse=True)
def clean_device(library):
    """Each test starts with the default budget, and must leave no race or bad access behind."""
    yield
    faults = STANDIN.take_faults() if STANDIN else cupy.cuda.runtime.deviceSynchronize()
    device.empty_caches()
    assert not set(faults or ())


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
def broken_compiler(fresh_warnings):
    """The driver cannot compile PTX, as in a container that lacks that part of it."""
    if not STANDIN:
        pytest.skip("makes the stand-in fail")
    kernel_for.cache_clear()
    with STANDIN.failing("cuModuleLoad", device.NO_PTX_COMPILER):
        yield
    kernel_for.cache_clear()
