"""The staging of tensors without a GPU: real host tensors that lie in the stand-in's memory."""

import contextlib
import ctypes
import io
from types import SimpleNamespace

import cupy
import numpy as np
import pytest
import torch

import treepack
from gpu.device import counting, overwrite, random, side_stream, standin_only, to_device
from treepack._arrays.library import of_class
from treepack.cuda import _download, _upload, pinned_buffer

pytestmark = standin_only


def tensor_on(array):
    memory = (ctypes.c_char * array.nbytes).from_address(array.data.ptr)
    memory.owner = array
    return torch.frombuffer(memory, dtype=getattr(torch, array.dtype.name)).view(array.shape)


@pytest.fixture
def stream(monkeypatch):
    """torch's current stream. Its runtime is told that there is one GPU, and allocates there."""
    stream = side_stream()

    def allocate(size, dtype, device):
        assert (dtype, device) == (torch.uint8, torch.device("cuda:0"))
        return tensor_on(cupy.empty(size, np.uint8))

    current = SimpleNamespace(cuda_stream=stream.ptr)
    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: current)
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda handle, device: stream)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    return stream


@pytest.fixture(params=[True, False], ids=["through CuPy", "without CuPy"])
def through_cupy(request, monkeypatch):
    for module in _download, _upload:
        monkeypatch.setattr(module, "has_cupy", lambda: request.param)
    return request.param


def download(tensors):
    """The stored bytes of each tensor, as the core would ask for them."""
    table, end = [], 0
    for tensor in tensors:
        dense = tensor.is_contiguous() or tensor.T.is_contiguous()
        table.append([end, tensor.nbytes, tensor.data_ptr(), 0, of_class(type(tensor)).code, dense])
        end += tensor.nbytes
    image = memoryview(bytearray(end))
    _download.download(np.array(table).tobytes(), tensors, image, None)
    return [bytes(image[offset : offset + size]) for offset, size, *_ in table]


def test_download(stream, through_cupy):
    host = random((40, 30))
    grid = tensor_on(to_device(host)).requires_grad_()
    with counting() as counts:
        stored = download([grid, grid.T, grid[3:], grid[::2, 1:], grid[:1].expand(3, -1)])
    expected = [host, host, host[3:], host[::2, 1:], host[[0, 0, 0]]]
    assert stored == [array.tobytes() for array in expected]
    assert counts["kernels"] == through_cupy


def test_download_follows_the_current_stream_of_torch(stream):
    array = to_device(random(50))
    overwrite(array, 7, stream)
    assert download([tensor_on(array)]) == [b"\x07" * 200]


@pytest.mark.parametrize("allocate", [bytearray, pinned_buffer])
def test_upload(stream, through_cupy, allocate):
    grid = torch.arange(12.0).reshape(3, 4)
    tree = [
        *(grid, grid.T, grid[:0], grid[1, 1], grid.bfloat16(), grid > 3, grid.to(torch.cdouble)),
        torch.nn.Parameter(grid + 1),
        (grid + 2).requires_grad_(),
    ]
    buffer = allocate(4096)
    treepack.pack_into(tree, buffer)
    back = treepack.unpack(buffer, device="cuda")
    for mine, theirs in zip(back, tree, strict=True):
        assert (type(mine), mine.dtype) == (type(theirs), theirs.dtype)
        assert (mine.requires_grad, mine.is_leaf) == (theirs.requires_grad, True)
        assert torch.equal(mine, theirs)
    storages = {tensor.untyped_storage().data_ptr() for tensor in back}
    assert len(storages) == len({tensor.dtype for tensor in tree})
    assert {cupy.cuda.runtime.pointerGetAttributes(each).device for each in storages} == {0}
    assert back[1].T.is_contiguous()
    torch.save(back, io.BytesIO())


def test_changing_one_tensor_leaves_the_graph_of_another_valid(stream):
    frame = treepack.pack([torch.ones(3, requires_grad=True), torch.ones(3)])
    weight, counter = treepack.unpack(frame, device="cuda")
    loss = weight.square().sum()
    counter += 1
    loss.backward()
    assert weight.grad.tolist() == [2, 2, 2]
