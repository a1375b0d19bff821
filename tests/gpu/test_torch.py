"""What is particular to CUDA tensors. Tests marked `each_library` have the rest."""

import io
from importlib import util

import cupy
import pytest
import torch

import treepack
from benchmarks import overlap
from gpu import STANDIN
from gpu.device import (
    KB,
    NO_GPU,
    OUT_OF_MEMORY,
    assert_on_device,
    counting,
    delay,
    filled,
    overwrite,
    own,
    random,
    rows,
    run_python,
    side_stream,
    standin_only,
    to_device,
    to_host,
    using,
)
from support.compare import assert_same
from treepack import Ragged
from treepack.cli import main
from treepack.cuda import pack_async, pinned_buffer

pytestmark = pytest.mark.parametrize("library", ["torch"], indirect=True)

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


@pytest.mark.parametrize("dtype", DTYPES)
def test_round_trip(dtype):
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


def test_a_model_trains_and_saves_after_a_round_trip():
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


def test_tied_and_lazily_conjugated_tensors():
    tensor = torch.randn(50, dtype=torch.complex64, device="cuda")
    tree = [tensor, tensor.detach(), tensor.conj()]
    back = treepack.unpack(treepack.pack(tree), device="cuda")
    assert back[0] is back[1]
    assert_tensors(back, tree, "cuda")


@pytest.mark.parametrize("named", [False, True])
def test_work_on_a_torch_stream_is_in_the_frame(named):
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


@pytest.mark.beside_cupy
def test_each_library_has_its_current_stream():
    tensor, array = torch.zeros(1 << 20, device="cuda").fill_(0), cupy.zeros(1 << 20, "u1")
    treepack.pack([tensor, array])
    with torch.cuda.stream(torch.cuda.Stream()), side_stream():
        make_busy()
        tensor.fill_(1)
        overwrite(array, 2, None)
        future = pack_async([tensor, array])
        tensor.fill_(3)
    back = treepack.unpack(future.result(), device="source")
    assert [type(each) for each in back] == [torch.Tensor, cupy.ndarray]
    assert [set(each.tolist()) for each in back] == [{1}, {2}]


def test_a_cupy_stream_for_tensors():
    tensor = torch.arange(99, device="cuda")
    torch.cuda.synchronize()
    for stream in side_stream(), cupy.cuda.Stream.null:
        back = treepack.unpack(treepack.pack(tensor, stream=stream), device="cuda", stream=stream)
        assert torch.equal(back, tensor)


def test_ragged_tensors():
    ragged = Ragged.from_arrays([torch.ones(length, 2, device="cuda") for length in (3, 0, 5)])
    back = treepack.unpack(treepack.pack(ragged), device="source")
    assert_tensors(back, ragged, "cuda")


def test_memory_that_torch_pinned():
    host, buffer = random(1000), torch.empty(8192, dtype=torch.uint8, pin_memory=True).numpy()
    treepack.pack_into(to_device(host), buffer)
    assert_same(to_host(treepack.unpack(buffer, device="cuda")), host)


def test_cupy_is_not_needed():
    code = """
sys.modules["cupy"] = None
import torch, treepack
frame = treepack.pack({"x": torch.arange(6, device="cuda")[::2]})
print(treepack.unpack(frame, device="cuda")["x"])
"""
    assert run_python(code).strip() == "tensor([0, 2, 4], device='cuda:0')"


WITHOUT_A_GPU = """
import torch, treepack
frame, devices = treepack.pack(torch.ones(3)), ["source", torch.device("cpu")]
print([treepack.unpack(frame, device=device).tolist() for device in devices])
try:
    treepack.unpack(frame, device="cuda")
except treepack.UnpackError as error:
    print(error)
"""


def test_without_a_gpu_that_torch_can_use():
    values, error = run_python(WITHOUT_A_GPU, **NO_GPU).splitlines()
    assert values == str([[1.0] * 3] * 2)
    assert "torch finds no usable GPU" in error


@pytest.mark.parametrize("allocate", [bytearray, pinned_buffer])
def test_tensors_go_up_as_what_they_were(allocate):
    grid = torch.arange(12.0).reshape(3, 4)
    tree = [
        *(grid, grid.T, grid[:0], grid[1, 1], grid.bfloat16(), grid > 3, grid.to(torch.cdouble)),
        *(torch.nn.Parameter(grid + n) for n in range(2)),
        *((grid + n).requires_grad_() for n in range(2)),
    ]
    buffer = allocate(4096)
    treepack.pack_into(tree, buffer)
    back = treepack.unpack(buffer, device="cuda")
    for mine, theirs in zip(back, tree, strict=True):
        assert (type(mine), mine.dtype, mine.is_cuda) == (type(theirs), theirs.dtype, True)
        assert (mine.requires_grad, mine.is_leaf) == (theirs.requires_grad, True)
        assert torch.equal(mine.cpu(), theirs)
    assert back[1].T.is_contiguous()
    torch.save(back, io.BytesIO())


@pytest.mark.parametrize("shape", [(3,), ()], ids=["rows", "scalars"])
def test_changing_one_tensor_leaves_the_graph_of_another_valid(shape):
    saved, changed = treepack.unpack(treepack.pack([*torch.ones(2, *shape)]), device="cuda")
    weight = torch.ones_like(saved, requires_grad=True)
    loss = (weight * saved).sum()
    changed += 1
    loss.backward()
    assert weight.grad.min() == weight.grad.max() == 1


def test_a_plain_torch_stream():
    host = random(50 * KB)
    tensor, stream = to_device(host), side_stream()
    with using(stream):
        named = torch.cuda.current_stream()
    plain = torch.Stream(stream_id=named.stream_id, device_index=0, device_type=1)
    delay(stream)
    overwrite(tensor, 3, stream)
    frame = treepack.pack(tensor, stream=plain)
    assert_on_device(treepack.unpack(frame, device="cuda", stream=plain), filled(host, 3))
    with pytest.raises(treepack.PackError, match="stream must be a CuPy or torch CUDA stream"):
        treepack.pack(tensor, stream=torch.Stream("cpu"))


@pytest.mark.beside_cupy
def test_one_tree_of_both_libraries_on_their_own_streams():
    host, theirs, ours = random(50 * KB), side_stream(), side_stream()
    tensor, array = to_device(host), treepack.unpack(treepack.pack(host), device="cuda")
    overwrite(tensor, 1, theirs)
    overwrite(array, 2, ours)
    with using(theirs), ours:
        back = treepack.unpack(treepack.pack([tensor, array]), device="source")
    assert list(map(type, back)) == [torch.Tensor, cupy.ndarray]
    assert_same(to_host(back), [filled(host, 1), filled(host, 2)])


@standin_only
@pytest.mark.filterwarnings("ignore:treepack cannot pin")
def test_a_failure_to_pin_is_not_left_for_the_next_kernel():
    tree = to_device(rows(50))
    with STANDIN.failing("cuMemHostRegister", OUT_OF_MEMORY):
        frame = treepack.pack(tree)
    # After a launch, torch raises the last error of CUDA's runtime.
    make_busy()
    assert frame == treepack.pack(tree)


@standin_only
def test_a_state_dict_goes_up_in_one_transfer():
    host = {f"layer{n}": random((n + 1, 7)) for n in range(200)}
    frame = treepack.pack(own(host))
    with counting() as counts:
        back = treepack.unpack(frame, device="cuda")
    assert counts["transfers"] == 1
    assert counts["launches"] <= 1
    assert_on_device(back, host)


def test_the_loops_of_the_overlap_benchmark_agree():
    loops = overlap.loops((4, 3, 8, 8), side=8, steps=3)
    assert {loop() for loop in loops.values()} == {3 * 4 * 3 * 8 * 8}


def test_doctor_needs_no_cupy(monkeypatch, capsys):
    find_spec = util.find_spec
    monkeypatch.setattr(util, "find_spec", lambda name: name != "cupy" and find_spec(name))
    assert main(["doctor", "--gpu"]) == 0
    assert "round trip of torch's tensors" in capsys.readouterr().out
