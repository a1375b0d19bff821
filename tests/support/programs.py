"""Running a scenario in a process of its own, where it may use signals, limits and forks freely."""

import subprocess
import sys
from pathlib import Path


def run_function(function, *arguments):
    """Calls `function`, which is at the top of a test module. It must return, and not warn."""
    script = f"from {function.__module__} import {function.__name__} as call; call(*{arguments!r})"
    child = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert (child.returncode, child.stderr) == (0, ""), child.stderr[-3000:]
    return child.stdout
