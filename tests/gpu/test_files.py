"""Device trees in files, and the command line where there is a device."""

import pytest
from cupy.cuda import runtime

import treepack
from gpu.device import assert_on_device, random, rows, to_device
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
    for finding in "ok CuPy", "ok CUDA driver", "ok NVRTC", "ok GPU 0 round trip on":
        assert finding in out


def test_doctor_sees_a_kernel_fail_to_compile(doctor, broken_compiler):
    with pytest.warns(Warning):
        status, out = doctor("--gpu")
    assert status == 0, out
    assert "missing NVRTC" in out
    assert "fix: pip install nvidia-cuda-nvrtc" in out


@pytest.mark.parametrize(
    ("version", "code", "status", "finding", "fix"),
    [
        (0, 35, 0, "missing CUDA driver none found", "install or update the NVIDIA driver"),
        (11040, 35, 1, "FAILED CUDA driver 11.4, but", "install or update the NVIDIA driver"),
        (13000, 100, 0, "missing CUDA driver 13.0, but", "check CUDA_VISIBLE_DEVICES"),
    ],
)
def test_doctor_tells_driver_faults_apart(doctor, monkeypatch, version, code, status, finding, fix):
    def fail():
        raise runtime.CUDARuntimeError(code)

    with monkeypatch.context() as patch:
        patch.setattr(runtime, "driverGetVersion", lambda: version)
        patch.setattr(runtime, "getDeviceCount", fail)
        found, out = doctor()
    assert found == status
    assert finding in out
    assert f"fix: {fix}" in out
