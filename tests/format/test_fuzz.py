"""A quick, seeded run of the fuzzer."""

import re
import subprocess
import sys
from pathlib import Path

from support.memory import linux_only


@linux_only
def test_mutated_frames_are_refused_or_read_alike(tmp_path):
    options = ["--seed", "1", "--runs", "5000", "--seconds", "100", "--findings", tmp_path]
    result = subprocess.run(
        [sys.executable, "-m", "format.fuzz", *options],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    # Mutations that were all refused, or all harmless, would prove little.
    total, read, refused = map(int, re.findall(r"\d+", result.stdout))
    assert min(read, refused) > total / 10
