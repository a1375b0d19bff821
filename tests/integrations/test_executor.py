"""`Executor` with torch, pandas and Arrow, beside `ProcessPoolExecutor`."""

import multiprocessing
import socket
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image
from scipy import sparse
from torch.utils.data import DataLoader

from treepack import Executor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
FORK = multiprocessing.get_context("fork")


def normalize(batch):
    [image] = batch
    image /= 255
    return float(image[0])


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_a_loader_s_workers_do_not_change_results(wrap):
    with Executor(1, FORK) as pool:
        images = list(pool.map(wrap, [np.full(20_000, 255.0)] * 3))
        loader = DataLoader(
            images, collate_fn=normalize, num_workers=1, multiprocessing_context=FORK
        )
        assert [list(loader) for _ in range(2)] == [[1.0] * 3] * 2
    assert [float(image[0]) for image in images] == [255] * 3


def tables(value):
    column = np.full(20_000, value)
    return (
        pd.DataFrame({"a": column, "b": pd.array(column, "Int64"), "c": column.astype(str)}),
        pa.table({"a": column, "b": column.astype(str)}),
        sparse.csr_array(column[None]),
        Image.fromarray(column.astype("u1").reshape(100, 200)),
        torch.from_numpy(column),
    )


def test_a_later_result_does_not_overwrite_an_earlier_one():
    with Executor(1, FORK) as pool:
        results = list(pool.map(tables, [1, 2, 3]))
    for value, (frame, table, matrix, image, tensor) in enumerate(results, 1):
        expected = tables(value)
        assert frame.equals(expected[0]) and table.equals(expected[1])
        assert matrix.sum() == np.asarray(image).sum() == tensor.numpy().sum() == 20_000 * value


def add_one(tree):
    tree["model"].weight.detach().numpy()[:] += 1
    tree["view"].numpy()[:] += 1
    return tree["view"]


@pytest.mark.parametrize("cls", [ProcessPoolExecutor, Executor])
@pytest.mark.parametrize("size", [4, 20_000])
def test_a_shared_tensor_stays_shared(cls, size):
    counts, model = torch.zeros(size).share_memory_(), torch.nn.Linear(1, 1).share_memory()
    torch.nn.init.zeros_(model.weight)
    with cls(1, FORK) as pool:
        for _ in range(3):
            returned = pool.submit(add_one, {"model": model, "view": counts[1:3]}).result()
    assert counts[:4].tolist() == [0, 3, 3, 0] and model.weight.item() == 3
    returned[0] = 9
    assert counts[1] == 9


def greet(pipe, connection, names):
    pipe.send("by pipe")
    connection.sendall(b"by socket")
    names.append("by proxy")


@pytest.mark.parametrize("cls", [ProcessPoolExecutor, Executor])
def test_pipes_sockets_and_proxies_are_sent(cls):
    with FORK.Manager() as manager, cls(1, FORK) as pool:
        # Started first, so that the worker inherits none of them.
        pool.submit(int).result()
        (reader, writer), (ours, theirs), names = FORK.Pipe(), socket.socketpair(), manager.list()
        with reader, writer, ours, theirs:
            pool.submit(greet, writer, theirs, names).result()
            assert (reader.recv(), ours.recv(99), names[0]) == ("by pipe", b"by socket", "by proxy")
