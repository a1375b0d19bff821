"""Round trips beside every peer. One row alone: `make bench BENCH='-k round_trip[ragged]'`."""

from functools import partial

import pytest

import treepack
from benchmarks.harness import duration
from benchmarks.peers import Codec, peers_for
from benchmarks.workloads import TARGETS, WORKLOADS, build
from support.compare import assert_same

SMALLER_THAN_MSGPACK = {"ragged", "records"}


@pytest.mark.parametrize("workload", WORKLOADS)
def test_round_trip(race, report, workload):
    tree = build(workload)
    assert_same(treepack.unpack(treepack.pack(tree)), tree)
    codecs = {"treepack": Codec(treepack.pack, treepack.unpack), **peers_for(workload)}
    calls, sizes = {}, {}
    for name, codec in codecs.items():
        data = codec.pack(tree)
        sizes[name] = len(data)
        calls[f"{name} pack"] = partial(codec.pack, tree)
        calls[f"{name} unpack"] = partial(codec.unpack, data)

    seconds = race.time(calls)

    totals, notes = {}, {}
    for name in codecs:
        pack, unpack = seconds[f"{name} pack"], seconds[f"{name} unpack"]
        totals[name] = pack + unpack
        notes[name] = f"pack{duration(pack):>11}   unpack{duration(unpack):>11}{sizes[name]:>14,} B"
    race.compare(totals, must=TARGETS.get(workload, 1), notes=notes)
    report.chart[workload] = totals
    if workload in SMALLER_THAN_MSGPACK:
        race.figure("size against msgpack", sizes["treepack"] / sizes["msgpack"], "x", at_most=1)
