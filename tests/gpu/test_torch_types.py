"""Modules, sparse and nested tensors on a GPU, and what torch's own savers make of an upload."""

import io

import pytest
import torch

import treepack
from gpu.device import NO_GPU, run_python
from treepack.cuda import pack_async

pytestmark = [
    pytest.mark.parametrize("library", ["torch"], indirect=True),
    pytest.mark.filterwarnings("ignore:.*(prototype stage|beta state)"),
]


def busy_stream():
    """A new stream that has some tens of milliseconds of work."""
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
    return stream


def saved_size(tensor):
    torch.save(tensor, file := io.BytesIO())
    return file.tell()


OPEN_MODULE = """
import treepack
print(treepack.load(sys.argv[1], allow_pickle=True).weight.tolist())
"""


def test_the_tensors_in_a_pickled_module_are_staged(tmp_path):
    layer = torch.nn.Linear(2, 2).cuda()
    with torch.cuda.stream(stream := busy_stream()), torch.no_grad():
        layer.weight.fill_(7)
    treepack.save(layer, path := tmp_path / "layer", allow_pickle=True, stream=stream)
    assert run_python(OPEN_MODULE, path, **NO_GPU) == "[[7.0, 7.0], [7.0, 7.0]]\n"
    back = treepack.load(path, allow_pickle=True, device="source")
    assert (type(back.weight), back.weight.is_cuda) == (torch.nn.Parameter, True)
    assert back.weight.tolist() == [[7, 7], [7, 7]]


def test_uploaded_weights_can_be_saved_one_by_one_and_by_safetensors(tmp_path):
    from safetensors.torch import load_file, save_model

    model = torch.nn.Sequential(*(torch.nn.Linear(40, 40) for _ in range(20)))
    state = model.state_dict()
    for tree in dict(state), [*state.values()][::2], [*state.values()][1:8:2]:
        back = treepack.unpack(treepack.pack(tree), device="cuda")
        for tensor in back.values() if type(back) is dict else back:
            assert tensor.untyped_storage().nbytes() == tensor.nbytes
    model.load_state_dict(treepack.unpack(treepack.pack(state), device="cuda"), assign=True)
    assert saved_size(model[0].weight) < 2 * model[0].weight.nbytes
    assert len(treepack.pack(model, allow_pickle=True)) < 2 * len(treepack.pack(state))
    save_model(model, path := str(tmp_path / "model.safetensors"))
    assert all(torch.equal(tensor, state[name]) for name, tensor in load_file(path).items())


def test_only_the_small_rows_of_a_long_list_share_a_storage():
    tensors = [torch.full((length,), 1.0) for length in (*range(1, 30), 250)]
    *small, large = treepack.unpack(treepack.pack(tensors), device="cuda")
    assert {row.untyped_storage().nbytes() for row in small} == {sum(row.nbytes for row in small)}
    assert large.untyped_storage().nbytes() == large.nbytes


def test_a_nested_tensor_is_ready_on_every_stream():
    rows = [torch.full((length, 2), float(length)) for length in (1, 3)]
    frame = treepack.pack(torch.nested.nested_tensor([row.cuda() for row in rows]))
    for stream in None, busy_stream():
        back = treepack.unpack(frame, device="source", stream=stream)
        with torch.cuda.stream(torch.cuda.Stream()):
            assert [row.tolist() for row in back.unbind()] == [row.tolist() for row in rows]


@pytest.mark.parametrize("pack", [treepack.pack, pack_async])
def test_a_tensor_whose_storage_a_hook_frees_is_refused(pack):
    class Late:
        pass

    def encode(_):
        tensors[0].untyped_storage().resize_(0)
        return 0

    treepack.register(Late, name=f"late {pack.__name__}", encode=encode, decode=int)
    for step in 1, 2:
        tensors = [torch.ones(1000, device="cuda")[::step] for _ in range(2)]
        with pytest.raises(treepack.PackError, match="resized or moved|storage was freed"):
            pack([tensors, Late()])


def sparse(values, indices):
    return torch.sparse_coo_tensor(indices[None], values, (5,), check_invariants=False)


def compressed(values, indices):
    columns = indices[1:] - 1
    return torch.sparse_csr_tensor(indices, columns, values[1:], (2, 5), check_invariants=False)


def jagged(values, indices):
    return torch.nested.nested_tensor_from_jagged(values[1:], indices)


def conjugated(values, _):
    return values.to(torch.complex64).conj()


def content(tensor):
    if tensor.is_nested:
        return [row.tolist() for row in tensor.unbind()]
    return tensor.to_dense().tolist()


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("make", [sparse, compressed, jagged, conjugated])
def test_every_type_follows_the_named_stream(make, non_blocking):
    values, indices = torch.tensor([4.0, 5.0, 6.0]), torch.tensor([0, 1, 2])
    on_device = [torch.full_like(part, -1, device="cuda") for part in (values, indices)]
    pinned = [part.pin_memory() for part in (values, indices)]
    torch.cuda.synchronize()
    tensor = make(*on_device)
    with torch.cuda.stream(stream := busy_stream()):
        parts = {
            sparse: lambda: (tensor._values(), tensor._indices()[0]),
            compressed: lambda: (*on_device, tensor.col_indices()),
            jagged: lambda: on_device,
            conjugated: lambda: (tensor.conj(),),
        }[make]()
        for part, source in zip(parts, [*pinned, indices[:2].pin_memory()], strict=False):
            part.copy_(source.to(part.dtype).pin_memory(), non_blocking=True)
    frame = treepack.pack(tensor, stream=stream)
    expected = content(make(values, indices))
    assert content(treepack.unpack(frame)) == expected
    stream = busy_stream()
    back = treepack.unpack(frame, device="source", stream=stream, non_blocking=non_blocking)
    assert back.is_cuda
    assert content(treepack.unpack(treepack.pack(back, stream=stream))) == expected


def test_a_pending_future_and_a_graph():
    tensor, graph = torch.ones(1 << 16, device="cuda"), torch.cuda.CUDAGraph()
    future = pack_async(tensor, stream=busy_stream())
    with torch.cuda.graph(graph):
        tensor.add_(1)
        frame = future.result()
    assert torch.equal(treepack.unpack(frame), torch.ones(1 << 16))
