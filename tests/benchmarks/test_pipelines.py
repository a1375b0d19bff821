"""The adapters beside what their libraries do alone."""

import contextlib
import itertools
from pydoc_data.topics import topics

import numpy as np
import pytest
import spacy
import torch
from distributed import Client, LocalCluster, wait
from spacy.tokens import DocBin
from torch.utils.data import DataLoader

from benchmarks.workloads import build
from integrations.conftest import en_core_web_sm  # noqa: F401 (a fixture)
from treepack import Packed, pack, unpack
from treepack.torch import collate

BATCH = 32
# The loader prefetches while its rival runs, so a turn must be much longer than what it prefetches.
PREFETCH = 2


class Repeated:
    """Samples that cost nothing to make, so that only collating and sending them is timed."""

    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        return self.samples[index % len(self.samples)]


def race_loaders(race, samples, collate_fns, *, batches=100, **options):
    """Seconds for each batch from one worker, once it is running."""

    def turn(collate_fn):
        loader = DataLoader(
            Repeated(samples), BATCH, num_workers=1, collate_fn=collate_fn, prefetch_factor=PREFETCH
        )
        stream = iter(loader)

        def take():
            for _ in itertools.islice(stream, batches):
                pass

        return take

    calls = {name: turn(collate_fn) for name, collate_fn in collate_fns.items()}
    race(calls, items=batches, **options)


def ragged_samples():
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(16, 129, (256, 4), generator=generator).tolist()
    return [[torch.randint(30_000, (n,), generator=generator) for n in row] for row in lengths]


def as_lists(samples):
    # Clones, as a dataset makes: torch would move its own tensors to shared memory only once.
    return [[tensor.clone() for tensor in field] for field in zip(*samples, strict=True)]


@pytest.mark.parametrize("fn", [None, as_lists], ids=["as_ragged", "as_lists"])
def test_loader_ragged_tensors(race, fn):
    rivals = {"treepack": collate(fn, ragged=fn is None), "stock DataLoader": as_lists}
    race_loaders(race, ragged_samples(), rivals, batches=30, must=10, aim=40)


def test_loader_dense_8_mb(race):
    samples = [torch.rand(256, 256) for _ in range(BATCH)]
    race_loaders(race, samples, {"treepack": collate(), "stock DataLoader": None}, must=2)


def stack_arrays(samples):
    return {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}


@pytest.mark.parametrize("width", [8, 128])
def test_loader_small_arrays(race, width):
    """The stock loader is at its best when NumPy arrays go through its pipe."""
    rng = np.random.default_rng(0)
    samples = [
        {"ids": rng.integers(30_000, size=width, dtype=np.int32), "x": rng.random(width, "f")}
        for _ in range(256)
    ]
    rivals = {"treepack": collate(stack_arrays), "stock DataLoader": stack_arrays}
    # The loader's own work is most of both times, so it takes many rounds to tell them apart.
    race_loaders(race, samples, rivals, rounds=100, must=1)


def test_loader_small_arrays_as_tensors(race):
    samples = list(np.random.default_rng(0).random((256, 128), "f"))
    race_loaders(race, samples, {"treepack": collate(), "stock DataLoader": None}, must=1)


def test_100_parsed_docs(race, en_core_web_sm):  # noqa: F811
    nlp = spacy.load(en_core_web_sm)
    blocks = "\n\n".join(topics.values()).split("\n\n")
    docs = list(nlp.pipe([" ".join(text.split()) for text in blocks if text[:1].isalpha()][:100]))

    def docbin():
        data = DocBin(docs=docs, store_user_data=True).to_bytes()
        return list(DocBin(store_user_data=True).from_bytes(data).get_docs(nlp.vocab))

    race(
        {"treepack": lambda: unpack(pack(docs), context={"vocab": nlp.vocab}), "DocBin": docbin},
        must=1.5,
    )
    race.note(
        f"{sum(map(len, docs)):,} tokens; treepack also carries doc.tensor, and DocBin does not"
    )


@contextlib.contextmanager
def two_workers(folder):
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            local_directory=str(folder),
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_ragged_between_dask_workers(race, tmp_path):
    """From a list on one worker to a list on the other, packing and unpacking included."""
    with two_workers(tmp_path) as client:
        here, there = client.nthreads()
        tree = client.submit(lambda: build("ragged"), workers=[here])
        wait(tree)

        def send(wrap, unwrap):
            sent = client.submit(wrap, tree, workers=[here], pure=False)
            count = client.submit(
                lambda got: sum(map(len, unwrap(got))), sent, workers=[there], pure=False
            )
            assert count.result() == 5 * 4096

        calls = {
            "treepack": lambda: send(Packed, Packed.unpack),
            "plain list": lambda: send(list, lambda same: same),
        }
        race(calls, must=5)
