"""Interleaved timing and a table of results against targets, behind the `race` fixture.

    def test_copy(race):
        race({"treepack": ours, "pickle": theirs}, must=2, aim=4)

`race(calls)` times and compares. `race.time(calls)` only times, `race.compare(seconds)` compares
times measured some other way, and `race.figure(...)` records any other number. A missed target
is marked in the table and does not fail the run, since timings depend on the machine.
"""

import gc
import itertools
import statistics
import time
from dataclasses import dataclass, field

# Each call is repeated for about this long in its turn.
TURN_SECONDS = 0.02
# Rounds are fitted into this, within the bounds below.
RACE_SECONDS = 3.0
MIN_ROUNDS, MAX_ROUNDS = 5, 21


@dataclass
class Report:
    """What a run has measured, in the order measured."""

    lines: list = field(default_factory=list)
    missed: list = field(default_factory=list)
    # Workload -> codec -> round-trip seconds.
    chart: dict = field(default_factory=dict)


class Race:
    def __init__(self, request, report):
        self._request = request
        self._report = report
        self._name = request.node.name.removeprefix("test_")
        report.lines += ["", self._name]

    def __call__(self, calls, *, must=None, aim=None, items=1, rounds=None):
        """Time `calls` and compare the first with the fastest of the rest."""
        seconds = self.time(calls, items=items, rounds=rounds)
        self.compare(seconds, must=must, aim=aim)
        return seconds

    def time(self, calls, *, items=1, rounds=None):
        """Median seconds for each call, freeing its result included, divided by `items`.

        Shared cores drift, so every call gets one turn in each round: pytest-benchmark times the
        first, and the rest run between its rounds. It allows one use in a test.

        Each turn starts with a call that is not timed. Otherwise a call would pay for the one
        before it, and a virtual machine's host takes back large pages that lie free for a second.
        """
        # The collector must not charge a peer for scanning pytest's own objects.
        gc.collect()
        gc.freeze()
        self._request.addfinalizer(gc.unfreeze)
        for call in calls.values():
            call()
        once = {name: _seconds(call, 1) for name, call in calls.items()}
        repeats = {name: max(1, int(TURN_SECONDS / seconds)) for name, seconds in once.items()}
        fitting = int(RACE_SECONDS / sum(once[name] * (repeats[name] + 1) for name in calls))
        first, *rest = calls
        turns = {name: [] for name in rest}

        def warm_up():
            calls[first]()

        def first_turn():
            _seconds(calls[first], repeats[first])

        def other_turns():
            for name in rest:
                calls[name]()
                turns[name].append(_seconds(calls[name], repeats[name]))

        benchmark = self._request.getfixturevalue("benchmark")
        rounds = rounds or min(MAX_ROUNDS, max(MIN_ROUNDS, fitting))
        benchmark.pedantic(first_turn, setup=warm_up, teardown=other_turns, rounds=rounds)
        medians = {first: benchmark.stats["median"] / repeats[first] / items}
        medians |= {name: statistics.median(turns[name]) / items for name in rest}
        benchmark.extra_info.update(calls_per_round=repeats[first], median_seconds=medians)
        return medians

    def compare(self, seconds, *, must=None, aim=None, notes=None):
        """Record how many times faster the first entry is than the fastest of the rest."""
        ours, *peers = seconds
        for name in [ours, *sorted(peers, key=seconds.get)]:
            ratio, note = seconds[name] / seconds[ours], (notes or {}).get(name, "")
            self.note(f"{name:<28}{duration(seconds[name]):>10}{ratio:>9.2f}x  {note}")
        if peers:
            best = min(peers, key=seconds.get)
            self.figure(f"speed-up on {best}", seconds[best] / seconds[ours], "x", must, aim=aim)

    def figure(self, label, value, unit="", at_least=None, *, at_most=None, aim=None):
        """Record one number, with the bound that it must keep and the value aimed for."""
        verdicts = []
        if at_least is not None:
            verdicts.append((f"must be >= {at_least:g}", value >= at_least))
        if at_most is not None:
            verdicts.append((f"must be <= {at_most:g}", value <= at_most))
        words = [f"{bound}: {'met' if met else 'MISSED'}" for bound, met in verdicts]
        if aim is not None:
            words.append(f"aim {aim:g}: {'met' if value >= aim else 'not reached'}")
        if not all(met for _, met in verdicts):
            self._report.missed.append(f"{self._name}: {label}")
        self.note(f"{label}: {value:.2f}{unit}   {'; '.join(words)}")

    def note(self, line):
        """Add a line to this test's part of the table."""
        self._report.lines.append(f"  {line}".rstrip())


def duration(seconds):
    for unit, size in ("s", 1), ("ms", 1e-3):
        if seconds >= size:
            return f"{seconds / size:.2f} {unit}"
    return f"{seconds * 1e6:.2f} us"


def _seconds(call, repeats):
    start = time.perf_counter()
    for _ in itertools.repeat(None, repeats):
        call()
    return (time.perf_counter() - start) / repeats
