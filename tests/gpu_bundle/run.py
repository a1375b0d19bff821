"""Runs the GPU tests and benchmarks of a bundle, and writes report.md and log.txt.

Each file of tests gets a process of its own, since one bad access spoils a CUDA context for good.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

BUNDLE = Path(__file__).resolve().parent
# The tests may take this share of the time. The benchmarks then run alone.
TESTS_SHARE = 0.55
IDENTIFY = """
import gpu, cupy, numpy, torch, treepack
runtime = cupy.cuda.runtime
if gpu.STANDIN:
    print("A rehearsal on the stand-in: no GPU")
else:
    count, name = runtime.getDeviceCount(), runtime.getDeviceProperties(0)["name"].decode()
    print(f"{count} x {name}, CUDA driver {runtime.driverGetVersion()}")
print()
print(*(f"{it.__name__} {it.__version__}" for it in (treepack, cupy, torch, numpy)), sep=", ")
"""


class Outcome(NamedTuple):
    name: str
    passed: bool
    output: str


def run(name, arguments, deadline):
    if time.monotonic() >= deadline:
        return Outcome(name, False, "not started: out of time")
    # A file, since a worker that is left behind would hold a pipe open.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=BUNDLE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = process.wait(deadline - time.monotonic())
            ending = f"\nkilled by signal {-status}" if status < 0 else ""
        except subprocess.TimeoutExpired:
            status, ending = None, "\nstopped: out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return Outcome(name, status == 0, output.read().rstrip() + ending)


def pytest(name, deadline, *options):
    # Only these plugins: a machine's own can take seconds to import.
    plugins = ["-p", "pytest_timeout", "-p", "pytest_benchmark.plugin", "-p", "no:cacheprovider"]
    outcome = run(name, ["-m", "pytest", "-q", "--tb=short", *plugins, name, *options], deadline)
    # pytest fails a file that is skipped whole, or that has no test of the chosen name.
    is_empty = re.search(r"^\d+ (skipped|deselected) in ", outcome.output, re.MULTILINE)
    return outcome._replace(passed=True) if is_empty else outcome


def write(folder, card, outcomes):
    lines = ["# treepack on a GPU", "", card.output, "", "| Part | Result |", "|---|---|"]
    for it in outcomes:
        last = it.output.rpartition("\n")[2]
        lines.append(f"| `{it.name}` | {'' if it.passed else '**Failed:** '}{last} |")
    log = "\n\n".join(f"##### {it.name}\n{it.output}" for it in outcomes)
    failures = re.findall(r"^(?:FAILED|ERROR) .*", log, re.MULTILINE)
    figures = re.findall(r"results: medians[^\n]*\n(.*?)(?=^=|^\d+ \w+.* in \d)", log, re.S | re.M)
    for title, parts in ("Failures", failures), ("Figures", [it.strip("\n") for it in figures]):
        lines += ["", f"## {title}", "", "```", *filter(None, parts), "```"]
    (folder / "log.txt").write_text(log + "\n", encoding="utf-8")
    (folder / "report.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the two files")
    parser.add_argument("--seconds", type=float, default=540, help="the most that it may take")
    parser.add_argument("--rehearse", action="store_true", help="use the stand-in, not a GPU")
    parser.add_argument("-k", default="", help="choose tests and benchmarks, as in pytest")
    options, start = parser.parse_args(), time.monotonic()
    deadline, outcomes = start + options.seconds, []
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site:
        install = ["install", "--quiet", "--no-index", "--no-deps", "--target", site]
        subprocess.run(
            [sys.executable, "-m", "pip", *install, *BUNDLE.glob("wheels/*")], check=True
        )
        os.environ.update(
            PYTHONPATH=os.pathsep.join([site, str(BUNDLE / "tests")]),
            PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
            TREEPACK_TEST_GPU="standin" if options.rehearse else "hardware",
        )
        card = run("card", ["-c", IDENTIFY], deadline)
        if not card.passed:
            sys.exit(f"{card.output}\nThis needs CuPy, torch and a GPU, or else --rehearse.")

        def note(outcome):
            # After each part, so that whatever ends the run leaves what was learned.
            outcomes.append(outcome)
            write(options.out, card, outcomes)

        def test(file):
            name, limit = str(file.relative_to(BUNDLE)), start + TESTS_SHARE * options.seconds
            return pytest(name, limit, "-k", options.k, "--timeout", "90")

        with ThreadPoolExecutor(min(6, os.cpu_count())) as threads:
            for outcome in threads.map(test, sorted(BUNDLE.glob("tests/gpu/test_*.py"))):
                note(outcome)
        file = "tests/benchmarks/test_gpu.py"
        names = re.findall(r"^def (test_\w+)", (BUNDLE / file).read_text("utf-8"), re.MULTILINE)
        # In parts, so that a crash or the deadline loses the figures of only one.
        for name in names:
            note(pytest(f"{file}::{name}", deadline, "-k", options.k, "--benchmark-quiet"))
    print((options.out / "report.md").read_text(encoding="utf-8"))
    return 0 if all(it.passed for it in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
