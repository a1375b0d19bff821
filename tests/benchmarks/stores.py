"""Datasets in each store, behind one interface, and the samples to put in them."""

import itertools
import os
import pickle
from pydoc_data.topics import topics

import datasets
import lmdb
import numpy as np
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter
from datasets.arrow_writer import ArrowWriter
from tokenizers import Tokenizer

import treepack
from benchmarks.workloads import build


def records(count):
    return _numbered(build("records", scale=4), count)


def text(count):
    """The paragraphs of Python's language reference, through BERT's tokenizer."""
    tokenizer = Tokenizer.from_pretrained("google-bert/bert-base-uncased")
    tokenizer.enable_truncation(512)
    paragraphs = [it for topic in topics.values() for it in topic.split("\n\n") if it.strip()]
    rows = [np.array(tokenizer.encode(it).ids, np.int32) for it in paragraphs]
    return _numbered([{"id": 0, "input_ids": row} for row in rows], count)


def _numbered(samples, count):
    return [it | {"id": i} for i, it in zip(range(count), itertools.cycle(samples))]


def sync(*paths):
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def evict(folder):
    """Drops the pages of its files that no process has mapped."""
    for path in folder.iterdir():
        descriptor = os.open(path, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def collate(samples):
    """The columns that `take` gives: arrays of numbers, joined rows with offsets, and lists."""
    batch = {}
    for key, first in samples[0].items():
        values = [sample[key] for sample in samples]
        if isinstance(first, np.ndarray):
            batch[key] = np.concatenate(values), np.cumsum([0, *map(len, values)])
        else:
            batch[key] = values if isinstance(first, str) else np.array(values)
    return batch


class Treepack:
    name = "treepack"

    @staticmethod
    def write(folder, samples):
        with treepack.Writer(folder, overwrite=True) as writer:
            for sample in samples:
                writer.append(sample)

    def __init__(self, folder, at_random=True):
        data = treepack.Dataset(folder)
        self.get, self.take, self.scan = data.__getitem__, data.take, data.__iter__

    def close(self):
        vars(self).clear()


class Lmdb:
    """One transaction of appends. Read with no locks or copies, and no read-ahead if at random."""

    name = "LMDB + pickle"

    @staticmethod
    def write(folder, samples):
        with lmdb.open(str(folder), map_size=1 << 34) as env, env.begin(write=True) as txn:
            for index, sample in enumerate(samples):
                txn.put(index.to_bytes(8), pickle.dumps(sample, 5), append=True)
        sync(folder)

    def __init__(self, folder, at_random=True):
        self.env = lmdb.open(str(folder), readonly=True, lock=False, readahead=not at_random)
        self.txn = self.env.begin(buffers=True)

    def get(self, index):
        return pickle.loads(self.txn.get(index.to_bytes(8)))

    def take(self, indices):
        get = self.txn.get
        return collate([pickle.loads(get(index.to_bytes(8))) for index in indices])

    def scan(self):
        return map(pickle.loads, self.txn.cursor().iternext(keys=False))

    def close(self):
        self.txn.abort()
        self.env.close()


class HuggingFace:
    """The writer under `from_generator`, without its cache, and a mapped file."""

    name, form = "datasets, numpy", "numpy"

    @staticmethod
    def write(folder, samples):
        def feature(value):
            if not isinstance(value, np.ndarray):
                return datasets.Value({int: "int64", float: "float64", str: "string"}[type(value)])
            if value.ndim == 1:
                return datasets.List(datasets.Value(value.dtype.name))
            return datasets.Array2D((None, value.shape[1]), value.dtype.name)

        features = datasets.Features({key: feature(it) for key, it in samples[0].items()})
        folder.mkdir(exist_ok=True)
        with ArrowWriter(features=features, path=str(folder / "data.arrow")) as writer:
            for sample in samples:
                writer.write(sample)
            writer.finalize()
        sync(folder / "data.arrow", folder)

    def __init__(self, folder, at_random=True):
        self.data = datasets.Dataset.from_file(str(folder / "data.arrow")).with_format(self.form)
        self.get = self.take = self.data.__getitem__

    def scan(self):
        for batch in self.data.iter(1000):
            for row in zip(*batch.values(), strict=True):
                yield dict(zip(batch, row, strict=True))

    def close(self):
        vars(self).clear()


class HuggingFaceLists(HuggingFace):
    name, form = "datasets, lists", None


class HuggingFaceArrow(HuggingFace):
    """For batches alone: it gives a table, and builds no sample."""

    name, form = "datasets, Arrow", "arrow"


class ArrayRecord:
    """One record to a group and no read-ahead, as for random access, and not compressed."""

    name = "ArrayRecord + pickle"

    @staticmethod
    def write(folder, samples):
        folder.mkdir(exist_ok=True)
        writer = ArrayRecordWriter(str(folder / "data"), "group_size:1,uncompressed")
        for sample in samples:
            writer.write(pickle.dumps(sample, 5))
        writer.close()
        sync(folder / "data", folder)

    def __init__(self, folder, at_random=True):
        options = "readahead_buffer_size:0" if at_random else ""
        buffer = {"file_reader_buffer_size": 32 << 10} if at_random else {}
        self.reader = ArrayRecordReader(str(folder / "data"), options, **buffer)

    def get(self, index):
        return pickle.loads(self.reader.read([index])[0])

    def take(self, indices):
        return collate(list(map(pickle.loads, self.reader.read(indices))))

    def scan(self):
        count = self.reader.num_records()
        for start in range(0, count, 8192):
            yield from map(pickle.loads, self.reader.read(start, min(start + 8192, count)))

    def close(self):
        self.reader.close()
