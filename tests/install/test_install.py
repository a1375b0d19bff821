"""A wheel, an sdist and the git repository each install into a new environment and work there."""

import subprocess
import sys
import venv

import pytest

from support.pages import ROOT, blocks, run

pytestmark = pytest.mark.timeout(1800)

# The data files of the package, and its command.
COMPLETE = """
import importlib.metadata, importlib.resources, sys
package = importlib.resources.files("treepack")
assert str(package).startswith(sys.prefix), package
for name in ["py.typed", "_native.pyi", "cuda/gather.ptx"]:
    assert package.joinpath(name).is_file(), name
assert callable(importlib.metadata.entry_points(group="console_scripts")["treepack"].load())
"""


def built(folder, *command):
    subprocess.run([sys.executable, "-m", "maturin", *command, "-o", folder], cwd=ROOT, check=True)
    (artifact,) = folder.iterdir()
    return artifact


SOURCES = {
    "wheel": lambda folder: built(folder, "build", "--release", "-i", sys.executable),
    "sdist": lambda folder: built(folder, "sdist"),
    # What is committed, so this also finds a file that was never added.
    "git": lambda _: f"git+{ROOT.as_uri()}",
}


@pytest.mark.parametrize("source", SOURCES)
def test_the_first_example_runs_in_a_new_environment(source, tmp_path):
    builder = venv.EnvBuilder(with_pip=True)
    builder.create(tmp_path / "environment")
    python = builder.ensure_directories(tmp_path / "environment").env_exe
    requirement = SOURCES[source](tmp_path / "dist")
    subprocess.run([python, "-m", "pip", "install", "--no-cache-dir", requirement], check=True)
    run([COMPLETE], tmp_path, python)
    run(blocks("README.md")[:1], tmp_path, python)
