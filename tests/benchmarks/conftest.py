import pytest

from benchmarks.harness import Race, Report
from benchmarks.workloads import MAIN

REPORT = Report()


def pytest_addoption(parser):
    parser.addoption("--chart", metavar="FILE", help="draw the codec's round trips into FILE")


@pytest.fixture
def report():
    return REPORT


@pytest.fixture
def race(request, report):
    return Race(request, report)


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("results: medians, and each time as a multiple of the first")
    for line in REPORT.lines:
        terminalreporter.line(line)
    terminalreporter.line("")
    for target in REPORT.missed:
        terminalreporter.line(f"MISSED {target}", red=True)

    # A partial run must not replace the whole chart.
    path, names = config.getoption("chart", None), [make.__name__ for make in MAIN]
    if path and REPORT.chart.keys() >= set(names):
        from benchmarks.chart import draw

        draw({name: REPORT.chart[name] for name in names}, path)
        terminalreporter.line(f"chart: {path}")
