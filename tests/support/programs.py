"""Running a scenario in a process of its own, where it may use signals, limits and forks freely."""

import subprocess
import sys
from pathlib import Path


def run_function(function, *arguments):
    """Calls `function`, which is at the top of a test module. It must return, and not warn."""
    module = function.__module__
    # A folder that is no package has its modules at the top.
    root = Path(sys.modules[module].__file__).parents[module.count(".")]
    script = f"import sys; sys.path.append({str(root)!r}); from {module} import {function.__name__}"
    script += f" as call; call(*{arguments!r})"
    child = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert (child.returncode, child.stderr) == (0, ""), child.stderr[-3000:]
    return child.stdout
