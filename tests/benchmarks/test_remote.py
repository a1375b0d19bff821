"""A local S3 server that adds 20 ms to each request: an epoch beside litdata, and a view."""

import collections
import multiprocessing
import os
import shutil
import statistics
import time
from functools import partial
from pydoc_data.topics import topics

# Before the import: litdata would otherwise be free to ask its registry for a newer version.
os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"

import boto3  # noqa: F401  (imported here, so that no epoch pays for it)
import numpy as np
import obstore  # noqa: F401
import pytest
import torch
from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming import Cache, downloader
from tokenizers import Tokenizer
from torch.utils.data import DataLoader

import treepack
from support import s3 as s3_server
from support.memory import linux_only
from treepack.torch import Sampler

pytestmark = linux_only

DELAY, COUNT, SHARD_BYTES, BATCH, ROUNDS = 0.02, 500_000, 4 << 20, 256, 3


@pytest.fixture(scope="module")
def s3():
    with s3_server.running() as server:
        yield server


def samples():
    """The paragraphs of Python's language reference, through BERT's tokenizer."""
    tokenizer = Tokenizer.from_pretrained("google-bert/bert-base-uncased")
    tokenizer.enable_truncation(512)
    paragraphs = [it for topic in topics.values() for it in topic.split("\n\n") if it.strip()]
    rows = [np.array(tokenizer.encode(it).ids, np.int32) for it in paragraphs]
    return ({"id": index, "input_ids": rows[index % len(rows)]} for index in range(COUNT))


def treepack_loader(options, _, url, cache, workers):
    data = treepack.Dataset(url, storage_options=options, cache=cache, arrays="torch")
    collate = treepack.torch.collate(partial(data.take, pad=0))
    options = {"sampler": Sampler(data), "num_workers": workers, "collate_fn": collate}
    return DataLoader(range(len(data)), BATCH, **options)


def pad_batch(batch):
    rows = [sample["input_ids"] for sample in batch]
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    padded = np.zeros((len(rows), lengths.max()), np.int32)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = np.concatenate(rows)
    ids = np.array([sample["id"] for sample in batch])
    return {"id": torch.from_numpy(ids), "input_ids": torch.from_numpy(padded)}


def litdata_loader(_, endpoint, url, cache, workers):
    # litdata's fastest client, obstore, needs this option for our server, which has no TLS.
    # litdata has no argument that passes it on.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    options = {
        "endpoint_url": endpoint,
        "region_name": "us-west-2",
        "aws_access_key_id": "dummy",
        "aws_secret_access_key": "dummy",
    }
    data = StreamingDataset(
        url, str(cache), shuffle=True, storage_options=options, max_pre_download=8
    )
    return StreamingDataLoader(data, batch_size=BATCH, num_workers=workers, collate_fn=pad_batch)


def time_epoch(make_loader, results):
    """From opening the dataset, with an empty cache, to its last padded batch."""
    multiprocessing.set_start_method("fork", force=True)
    start = time.perf_counter()
    ids = [batch["id"].numpy().copy() for batch in make_loader()]
    seconds = time.perf_counter() - start
    assert np.array_equal(np.sort(np.concatenate(ids)), np.arange(COUNT))
    results.put(seconds)


def test_remote_epoch(race, s3, tmp_path):
    # In a forked process, litdata would wait for ever on the OpenMP threads of earlier benchmarks.
    bucket, context = s3.new_bucket(), multiprocessing.get_context("spawn")
    options = {"shard_bytes": SHARD_BYTES, "storage_options": s3.options}
    with treepack.Writer(f"{bucket}/treepack", **options) as writer:
        writer.extend(samples())
    (tmp_path / "litdata").mkdir()
    chunks = Cache(str(tmp_path / "litdata"), chunk_bytes=SHARD_BYTES)
    for index, sample in enumerate(samples()):
        chunks[index] = sample
    chunks.done()
    chunks.merge()
    s3.files.put(f"{tmp_path}/litdata/", f"{bucket}/litdata", recursive=True)

    seconds, fetched = collections.defaultdict(list), collections.defaultdict(list)
    loaders = {"treepack": treepack_loader, "litdata": litdata_loader}
    for _ in range(ROUNDS):
        for workers in 0, 2:
            for name, loader in loaders.items():
                s3.reset(DELAY)
                url, results = f"{bucket}/{name}", context.SimpleQueue()
                make = partial(loader, s3.options, s3.endpoint, url, tmp_path / "cache", workers)
                # A process of its own has no connection, and no client, from an earlier epoch.
                (child := context.Process(target=time_epoch, args=(make, results))).start()
                child.join()
                assert child.exitcode == 0
                seconds[name, workers].append(results.get() / COUNT)
                fetched[name].append(sum(size for _, size in s3.log("GET ")))
                shutil.rmtree(tmp_path / "cache")
    medians = {key: statistics.median(times) for key, times in seconds.items()}
    for (name, workers), each in medians.items():
        race.note(f"{name}, {workers} workers: {1 / each:,.0f} samples a second")
    race.compare({name: min(medians[name, 0], medians[name, 2]) for name in loaders}, must=1.5)
    for name in loaders:
        stored = s3.files.du(f"{bucket}/{name}")
        label = f"{name} fetches, of its {stored / 1e6:.0f} MB"
        at_most = 1.1 if name == "treepack" else None
        race.figure(label, max(fetched[name]) / stored, "x", at_most=at_most)


def test_remote_view(race, s3):
    random, url = np.random.default_rng(0), f"{s3.new_bucket()}/model.tpk"
    tree = {f"layer {it}": random.standard_normal(1_000_000, np.float32) for it in range(25)}
    treepack.save(tree, url, storage_options=s3.options)
    s3.reset(DELAY)
    array = treepack.view(url, storage_options=s3.options)["layer 13"]
    assert np.array_equal(array, tree["layer 13"])
    log = s3.log()
    race.figure("requests for a 4 MB array of 100 MB", len(log), at_most=8)
    race.figure("bytes for it", sum(size for _, size in log) / 1e6, " MB", at_most=12)
