"""`make gpu-bundle`: a folder that tests treepack on a GPU machine with no Rust and no network."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTHON, LIMIT = "3.12", 64 * 10**6
TOOLS = [
    *("hypothesis", "ml_dtypes", "msgpack-numpy", "psutil", "safetensors", "tqdm"),
    *("pytest", "pytest-benchmark", "pytest-timeout"),
]
# The tests of the manual read its pages and the example.
COPIED = [
    *("pyproject.toml", "README.md", "docs", "examples"),
    *("tests/conftest.py", "tests/benchmarks", "tests/gpu", "tests/support"),
]


def prepare(bundle):
    shutil.rmtree(bundle, ignore_errors=True)
    wheels, python = bundle / "wheels", [sys.executable, "-m"]
    build = ["build", "--release", "--interpreter", f"python{PYTHON}", "--out", wheels]
    # In a folder of its own, or the next `make build` would compile everything again.
    target = ["--target-dir", ROOT / "target/gpu-bundle"]
    subprocess.run([*python, "maturin", *build, *target], cwd=ROOT, check=True)
    download = ["download", "--quiet", "--only-binary=:all:", "--python-version", PYTHON]
    subprocess.run([*python, "pip", *download, "--dest", wheels, *TOOLS], check=True)
    # The machine's own is the one that its CuPy and torch go with.
    for wheel in wheels.glob("numpy-*"):
        wheel.unlink()
    for name in COPIED:
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, bundle / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            (bundle / name).parent.mkdir(exist_ok=True)
            shutil.copy(ROOT / name, bundle / name)
    shutil.copy(Path(__file__).with_name("run.py"), bundle)
    size = sum(file.stat().st_size for file in bundle.rglob("*") if file.is_file())
    if size >= LIMIT:
        sys.exit(f"the bundle has {size / 1e6:.0f} MB, and must stay under {LIMIT / 1e6:.0f}")
    print(f"{size / 1e6:.1f} MB. On the GPU machine: python{PYTHON} {bundle}/run.py")


if __name__ == "__main__":
    prepare(Path(sys.argv[1]))
