"""The pages that use a GPU, and the example, run as they are written."""

import pytest

from gpu.device import NO_DRIVER, run_python
from support.pages import ROOT, blocks, pages, run

RUN_SCRIPT = "import runpy; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


@pytest.mark.parametrize("page", pages(needing="gpu"))
def test_pages(page, tmp_path):
    run(blocks(page), tmp_path)


def test_the_example(tmp_path):
    example, path = ROOT / "examples/gpu_vectors.py", tmp_path / "vectors.tpk"
    saved = run_python(RUN_SCRIPT, example, "save", path)
    assert saved == "saved (20000, 300) from cuda:0\n"
    opened = run_python(
        f"sys.modules['cupy'] = None; {RUN_SCRIPT}", example, "open", path, **NO_DRIVER
    )
    assert opened.startswith("opened (20000, 300) as numpy.ndarray\nnearest to word42: word42 ")
