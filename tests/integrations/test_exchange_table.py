"""Tensors that are described and made through DLPack's C exchange table."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from treepack import pack, unpack

pytestmark = pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="this torch has no table"
)


def run(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def outcomes(table):
    return json.loads(run(Path(__file__).with_name("exchanged_tensors.py"), table))


@pytest.fixture(scope="module")
def with_table():
    is_used, found = outcomes("kept")
    assert is_used
    return found


@pytest.mark.parametrize("table", ["missing", "newer"])
def test_python_gives_the_same_frames_refusals_and_tensors(with_table, table):
    is_used, found = outcomes(table)
    assert not is_used
    assert list(found) == list(with_table)
    for name in found:
        assert found[name] == with_table[name], name


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("torch.uint4", "dtype torch.uint4"),
        ("freed, with an offset", "freed, shrunk"),
        ("shrunk, with strides", "freed, shrunk"),
        ("between processes", "shared memory"),
    ],
)
def test_what_the_table_cannot_tell_is_still_refused(with_table, name, cause):
    assert cause in with_table[name]["refusal"]


@pytest.mark.parametrize("buffer", [bytes, bytearray])
def test_ordinary_tensors_run_no_python_code(buffer):
    tree = {"a": torch.ones(2, 3).T, "b": [torch.arange(3), torch.ones(2, dtype=torch.bfloat16)]}
    unpack(pack(tree))
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        unpack(buffer(pack(tree)))
    finally:
        sys.setprofile(None)
    assert calls == []


def test_ties_are_found_among_many_layouts():
    tensors = [torch.ones(2, width) for width in range(1, 20)]
    copies = unpack(pack({"first": tensors, "again": [tensor.detach() for tensor in tensors]}))
    assert all(first is again for first, again in zip(*copies.values(), strict=True))
    assert [copy.shape for copy in copies["first"]] == [tensor.shape for tensor in tensors]


def test_a_view_holds_its_buffer_until_another_thread_frees_it():
    buffer = bytearray(pack(torch.arange(4)))
    held = [unpack(buffer)[1:]]
    with pytest.raises(BufferError):
        buffer.clear()
    assert held[0].tolist() == [1, 2, 3]
    thread = threading.Thread(target=held.clear)
    thread.start()
    thread.join()
    buffer.clear()


def test_tensors_may_outlive_the_interpreter():
    program = """
import torch, treepack
frame = treepack.pack(torch.arange(4.0))
kept = [treepack.unpack(frame), treepack.unpack(bytearray(frame))]
kept.append(kept)
# The autograd graph holds this view from C++ alone.
torch.graph = torch.ones(4, requires_grad=True) * treepack.unpack(bytearray(frame))
print(kept[1].sum().item())
"""
    assert run("-c", program) == "6.0\n"
