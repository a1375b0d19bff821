"""The chart of round trips in docs/performance.md."""

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness import duration

OURS, PEER = "#0b6e4f", "#b4bcc4"


def draw(seconds_by_workload, path):
    """One panel for each workload, with a bar for each codec, fastest first."""
    figure = Figure(figsize=(9, 8.5), layout="constrained")
    figure.suptitle("Time to pack and unpack (shorter is better)")
    rows = -(-len(seconds_by_workload) // 2)
    for place, (workload, seconds) in enumerate(seconds_by_workload.items(), start=1):
        panel = figure.add_subplot(rows, 2, place)
        names = sorted(seconds, key=seconds.get, reverse=True)
        times = [seconds[name] for name in names]
        bars = panel.barh(names, times, color=[OURS if n == "treepack" else PEER for n in names])
        panel.bar_label(bars, [duration(time) for time in times], padding=3, fontsize=9)
        panel.set_title(workload, loc="left", fontweight="bold")
        panel.set(xlim=(0, 1.25 * times[0]), xticks=[])
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
    # Text stays text, and equal figures give an equal file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "treepack"}):
        figure.savefig(path, metadata={"Date": None})
