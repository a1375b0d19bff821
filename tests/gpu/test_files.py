"""Device trees in files, and the command line where there is a device."""

import re
import sys

import pytest

import treepack
from gpu import STANDIN
from gpu.device import (
    LAUNCH_FAILURE,
    NO_DRIVER,
    NO_GPU,
    assert_on_device,
    counting,
    random,
    rows,
    run_python,
    standin_only,
    to_device,
)
from treepack.cli import main


@pytest.mark.parametrize("compress", [None, "lz4", "zstd"])
def test_a_saved_device_tree_verifies_and_shows_its_source(tmp_path, capsys, compress):
    host, path = {"table": random((300, 300)), "rows": rows(40)}, str(tmp_path / "tree.tpk")
    treepack.save(to_device(host), path, checksum=True, compress=compress)
    assert_on_device(treepack.load(path, device="source"), host)
    assert main(["verify", path]) == main(["inspect", path]) == 0
    out = capsys.readouterr().out
    assert "checksum matches" in out
    assert '"table": cupy.ndarray float32[300, 300] from cuda:0  (360 kB)' in out


@pytest.fixture
def doctor(capsys):
    def run(*options):
        status = main(["doctor", *options])
        return status, " ".join(capsys.readouterr().out.split())

    return run


def test_doctor_makes_a_round_trip(doctor):
    status, out = doctor("--gpu")
    assert status == 0, out
    for finding in "ok CuPy", "ok CUDA driver", "ok GPU 0 the kernel runs on", "of CuPy's arrays":
        assert finding in out


@pytest.fixture
def no_libraries(monkeypatch):
    for name in "cupy", "torch":
        monkeypatch.setitem(sys.modules, name, None)


@standin_only
def test_doctor_runs_the_kernel_with_no_library(doctor, no_libraries):
    with counting() as counts:
        status, out = doctor("--gpu")
    assert (status, counts["launches"]) == (0, 2), out
    assert "ok GPU 1 the kernel runs on the stand-in" in out


def test_doctor_sees_a_kernel_fail_to_load(doctor, broken_compiler):
    with pytest.warns(Warning):
        status, out = doctor("--gpu")
    assert status == 0, out
    assert "missing kernel small and strided arrays are slower on GPU 0: cuModuleLoadData" in out
    assert "fix: update the NVIDIA driver" in out


@standin_only
def test_doctor_sees_a_kernel_fail_to_run(doctor, no_libraries):
    with STANDIN.failing("cuLaunchKernel", LAUNCH_FAILURE):
        status, out = doctor()
    assert (status, "FAILED GPU 0 cuLaunchKernel failed with" in out) == (1, True)
    with STANDIN.skipping_work():
        status, out = doctor()
    assert (status, "FAILED GPU 0 the kernel gave wrong values" in out) == (1, True)


DOCTOR = """
sys.modules["cupy"] = None
from treepack.cli import main
print(main(["doctor"]), main(["doctor", "--gpu"]))
"""
MISMATCHED = "import gpu; failure = gpu.STANDIN.failing('cuInit', 803); failure.__enter__()"


@standin_only
@pytest.mark.parametrize(
    ("setup", "machine", "statuses", "finding"),
    [
        ("", NO_DRIVER, "0 1", r"missing CUDA driver none found fix: install or update"),
        ("", NO_GPU, "0 1", r"missing CUDA driver \d+\.\d, but .* fix: check CUDA_VISIBLE_DEVICES"),
        (
            MISMATCHED,
            {},
            "1 1",
            r"FAILED CUDA driver \d+\.\d, but cuInit .* fix: install or update",
        ),
    ],
    ids=["no driver", "no GPU", "a broken driver"],
)
def test_doctor_tells_driver_faults_apart(setup, machine, statuses, finding):
    out = " ".join(run_python(setup + DOCTOR, **machine).split())
    assert out.endswith(statuses)
    assert re.search(finding, out)
