"""CUDA tensors. torch has its own runtime, which the stand-in does not replace."""

import io

import cupy
import pytest
import torch

import treepack
from gpu.device import hardware_only, random, run_python, side_stream, standin_only, to_device
from support.compare import assert_same
from treepack import Ragged, UnpackError
from treepack.cuda import _download, _upload, pack_async, pinned_buffer

DTYPES = [
    "bool",
    "uint8",
    "int16",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "complex128",
    "float8_e4m3fn",
]


@pytest.fixture(params=["through CuPy", "without CuPy"])
def either_way(request, monkeypatch):
    if request.param == "without CuPy":
        for module in _download, _upload:
            monkeypatch.setattr(module, "has_cupy", lambda: False)


def views(grid):
    return [grid, grid.T, grid[::2, 1:], grid[:, 3], grid[:0], grid[2, 2], grid[0].expand(3, -1)]


def assert_tensors(actual, expected, device):
    for mine, theirs in zip(actual, expected, strict=True):
        assert (type(mine), mine.device.type, mine.dtype) == (type(theirs), device, theirs.dtype)
        assert mine.requires_grad == theirs.requires_grad
        assert torch.equal(*(each.detach().cpu().to(torch.complex128) for each in (mine, theirs)))


def make_busy():
    """Keep torch's current stream busy for some tens of milliseconds."""
    torch.cuda._sleep(100_000_000)


@hardware_only
@pytest.mark.parametrize("dtype", DTYPES)
def test_round_trip(dtype, either_way):
    grid = (torch.rand(40, 30) * 9).floor().to(getattr(torch, dtype))
    rows = [grid[index, :index] for index in range(30)]
    tree = views(grid.cuda()) + [row.cuda() for row in rows]
    frame, buffer = treepack.pack(tree), pinned_buffer(1 << 20)
    assert pack_async(tree).result() == buffer[: treepack.pack_into(tree, buffer)] == frame
    assert_tensors(treepack.unpack(frame), tree, "cpu")
    assert_tensors(treepack.unpack(buffer, device="source"), tree, "cuda")
    back = treepack.unpack(treepack.pack(views(grid)), device=torch.device("cuda", 0))
    assert_tensors(back, views(grid), "cuda")
    assert back[1].T.is_contiguous()


@hardware_only
def test_a_model_trains_and_saves_after_a_round_trip(either_way):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)).cuda()
    tensors = [*model.parameters(), *model.buffers(), torch.ones(3).cuda().requires_grad_()]
    back = treepack.unpack(treepack.pack(tensors), device="source")
    assert_tensors(back, tensors, "cuda")
    loss = back[0].square().sum()
    with torch.no_grad():
        back[1] += 1
    loss.backward()
    assert torch.equal(back[0].grad, 2 * tensors[0])
    torch.save(back, io.BytesIO())


@hardware_only
def test_tied_and_lazily_conjugated_tensors():
    tensor = torch.randn(50, dtype=torch.complex64, device="cuda")
    tree = [tensor, tensor.detach(), tensor.conj()]
    back = treepack.unpack(treepack.pack(tree), device="cuda")
    assert back[0] is back[1]
    assert_tensors(back, tree, "cuda")


@hardware_only
@pytest.mark.parametrize("named", [False, True])
def test_work_on_a_torch_stream_is_in_the_frame(named, either_way):
    tensor, stream = torch.zeros(1 << 20, device="cuda"), torch.cuda.Stream()
    treepack.pack([tensor.fill_(0), tensor[::2]])
    with torch.cuda.stream(stream):
        make_busy()
        tensor.fill_(7)
        frame = None if named else treepack.pack([tensor, tensor[::2]])
    frame = frame or treepack.pack([tensor, tensor[::2]], stream=stream)
    assert [set(each.tolist()) for each in treepack.unpack(frame)] == [{7}, {7}]
    back = treepack.unpack(frame, device="cuda", stream=stream)
    assert back[0].sum().item() == 7 << 20


@hardware_only
def test_each_library_has_its_current_stream():
    tensor, array = torch.zeros(1 << 20, device="cuda").fill_(0), cupy.zeros(1 << 20)
    treepack.pack([tensor, array])
    with torch.cuda.stream(torch.cuda.Stream()), side_stream():
        make_busy()
        tensor.fill_(1)
        array.fill(2)
        future = pack_async([tensor, array])
        tensor.fill_(3)
    back = treepack.unpack(future.result(), device="source")
    assert [type(each) for each in back] == [torch.Tensor, cupy.ndarray]
    assert [set(each.tolist()) for each in back] == [{1}, {2}]


@hardware_only
def test_a_cupy_stream_for_tensors(either_way):
    tensor = torch.arange(99, device="cuda")
    torch.cuda.synchronize()
    for stream in side_stream(), cupy.cuda.Stream.null:
        back = treepack.unpack(treepack.pack(tensor, stream=stream), device="cuda", stream=stream)
        assert torch.equal(back, tensor)


@hardware_only
def test_ragged_tensors():
    ragged = Ragged.from_arrays([torch.ones(length, 2, device="cuda") for length in (3, 0, 5)])
    back = treepack.unpack(treepack.pack(ragged), device="source")
    assert_tensors(back, ragged, "cuda")


@hardware_only
def test_memory_that_torch_pinned():
    host, buffer = random(1000), torch.empty(8192, dtype=torch.uint8, pin_memory=True).numpy()
    treepack.pack_into(to_device(host), buffer)
    assert_same(treepack.unpack(buffer, device="cuda").get(), host)


@hardware_only
def test_cupy_is_not_needed():
    code = """
sys.modules["cupy"] = None
import torch, treepack
frame = treepack.pack({"x": torch.arange(6, device="cuda")[::2]})
print(treepack.unpack(frame, device="cuda")["x"])
"""
    assert run_python(code).strip() == "tensor([0, 2, 4], device='cuda:0')"


@standin_only
def test_without_a_gpu_that_torch_can_use(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    frame = treepack.pack(torch.ones(3))
    with pytest.raises(UnpackError, match="torch finds no usable GPU"):
        treepack.unpack(frame, device="cuda")
    for device in "source", torch.device("cpu"):
        assert torch.equal(treepack.unpack(frame, device=device), torch.ones(3))
