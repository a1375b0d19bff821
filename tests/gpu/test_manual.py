"""The GPU page and its example run as they are written."""

import re
from pathlib import Path

from gpu.device import run_python

ROOT = Path(__file__).parents[2]
RUN_SCRIPT = "import runpy; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


def test_the_page():
    blocks = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/gpu.md").read_text(), re.M | re.S)
    assert blocks
    run_python(
        "\n".join(["import gpu", *blocks, "assert not (gpu.STANDIN and gpu.STANDIN.faults)"])
    )


def test_the_example(tmp_path):
    example, path = ROOT / "examples/gpu_vectors.py", tmp_path / "vectors.tpk"
    saved = run_python(f"import gpu; {RUN_SCRIPT}", example, "save", path)
    assert saved == "saved (20000, 300) from cuda:0\n"
    opened = run_python(f"sys.modules['cupy'] = None; {RUN_SCRIPT}", example, "open", path)
    assert opened.startswith("opened (20000, 300) as numpy.ndarray\nnearest to word42: word42 ")
