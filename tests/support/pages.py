"""The examples in the README and the docs. A page's python blocks run in order, as one script."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_IMPORT = re.compile(r"^\s*(?:import|from) (?:treepack\.)?(\w+)", re.MULTILINE)
_HEAVY = {"cupy", "dask", "distributed", "spacy", "thinc", "torch", "transformers"}


def blocks(page):
    return _BLOCK.findall((ROOT / page).read_text(encoding="utf-8"))


def pages(needing):
    """The pages with examples that need "nothing" beyond the tests, "extras", or a "gpu"."""
    paths = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    names = sorted(path.relative_to(ROOT).as_posix() for path in paths)
    return [name for name in names if blocks(name) and _needs(name) == needing]


def _needs(page):
    imports = set(_IMPORT.findall("".join(blocks(page))))
    return "gpu" if "cupy" in imports else "extras" if imports & _HEAVY else "nothing"


def run(blocks, folder, python=sys.executable):
    script = folder / "example.py"
    script.write_text("\n".join(blocks), encoding="utf-8")
    result = subprocess.run(
        [python, "-X", "utf8", script], cwd=folder, capture_output=True, encoding="utf-8"
    )
    assert result.returncode == 0, result.stderr
