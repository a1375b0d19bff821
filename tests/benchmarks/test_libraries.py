"""Round trips of other libraries' types, beside every peer that gives them back exactly."""

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image
from scipy import sparse

import treepack
from benchmarks.peers import Codec, everyday_peers
from integrations.strictest import assert_identical


@treepack.register
class Event(msgspec.Struct):
    id: int
    user: str
    score: float
    tags: list[str]
    seen: bool


def data_frame(random):
    """100 MB: numbers, times, nullable ints, categories and text."""
    rows = 1_000_000
    words = np.array([f"word {n}" for n in range(1000)], object)
    columns = {f"feature {n}": random.random(rows) for n in range(7)}
    return pd.DataFrame(
        columns
        | {
            "id": np.arange(rows),
            "time": pd.date_range("2020", periods=rows, freq="s", tz="UTC"),
            "count": pd.arrays.IntegerArray(
                random.integers(0, 99, rows), random.random(rows) < 0.1
            ),
            "kind": pd.Categorical(random.choice(words, rows)),
            "text": random.choice(words, rows),
        }
    )


def csr_matrix(random):
    return sparse.random_array(
        (100_000, 50_000), density=0.001, format="csr", dtype="f4", rng=random
    )


def images(random):
    return [Image.fromarray(random.integers(0, 256, (224, 224, 3), "u1")) for _ in range(64)]


def struct_rows(random):
    return [
        Event(n, f"user {random.integers(500)}", random.random(), ["a", "b"][: n % 3], n % 2 == 0)
        for n in range(4000)
    ]


def _to_arrow(frame):
    table, sink = pa.Table.from_pandas(frame), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


OWN_PEERS = {
    data_frame: {
        "arrow-ipc": Codec(
            _to_arrow, lambda it: pa.ipc.open_stream(it).read_pandas(split_blocks=True)
        )
    },
    struct_rows: {
        "msgspec-typed": Codec(
            msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(list[Event]).decode
        )
    },
}


@pytest.mark.parametrize(
    "build", [data_frame, csr_matrix, images, struct_rows], ids=lambda build: build.__name__
)
def test_library_type(race, build):
    tree = build(np.random.default_rng(0))
    assert_identical(treepack.unpack(treepack.pack(tree)), tree)
    codecs = {"treepack": Codec(treepack.pack, treepack.unpack)}
    for peer, codec in (everyday_peers(torch, ()) | OWN_PEERS.get(build, {})).items():
        try:
            assert_identical(codec.unpack(codec.pack(tree)), tree)
        except Exception as error:
            race.note(f"{peer} does not give it back: {type(error).__name__}")
        else:
            codecs[peer] = codec

    def round_trip(pack, unpack):
        return lambda: unpack(pack(tree))

    race({peer: round_trip(*codec) for peer, codec in codecs.items()}, must=1, rounds=9)
    race.figure("frame", len(treepack.pack(tree)) / 1e6, " MB")
