"""Prints, as JSON, what happens to each of many tensors when it is packed and unpacked.

The argument says what becomes of torch's DLPack exchange table first: "kept", "missing" or "newer".
"""

import ctypes
import io
import json
import sys
import warnings

import numpy as np
import torch

import treepack
from treepack._arrays import lookup
from treepack._arrays.library import BETWEEN_PROCESSES

# Only the version, so a reader that looked at any function of this table would read past its end.
NEWER_TABLE = (ctypes.c_uint32 * 2)(2, 0)
CAPSULE_NAME = b"dlpack_exchange_api"


def replace_table(how):
    if how == "missing" and "__dlpack_c_exchange_api__" in vars(torch.Tensor):
        del torch.Tensor.__dlpack_c_exchange_api__
    elif how == "newer":
        new = ctypes.pythonapi.PyCapsule_New
        new.restype = ctypes.py_object
        torch.Tensor.__dlpack_c_exchange_api__ = new(NEWER_TABLE, CAPSULE_NAME, None)


class Subclass(torch.Tensor):
    pass


def with_attribute(tensor):
    tensor.note = "kept"
    return tensor


def with_storage_size(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


def tensors():
    bits = torch.arange(96, dtype=torch.uint8) % 2
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    for dtype in sorted(dtypes, key=str):
        if not str(dtype).startswith("torch.q"):
            yield str(dtype), bits.view(dtype).view(2, -1)
    block = torch.arange(120.0).reshape(2, 3, 4, 5)
    numbers = torch.tensor([1 + 2j, 3 - 4j])
    yield from {
        "scalar": block[1, 1, 1, 1],
        "empty": block[:, :0],
        "offset": block[1],
        "transposed": block[0, 0].T,
        "channels last": block.contiguous(memory_format=torch.channels_last),
        "stepped": block[:, ::2, 1:],
        "expanded": block[0, 0, 0].expand(3, 5),
        "overlapping": block.flatten().unfold(0, 3, 2),
        "unit axes": block.as_strided((1, 4, 1), (7, 1, 9)),
        "many axes": torch.ones((1,) * 9 + (2,)),
        "too many axes": torch.ones((1,) * 65),
        "requires_grad": block.clone().requires_grad_(),
        "result": block.clone().requires_grad_() * 2,
        "parameter": torch.nn.Parameter(block),
        "frozen parameter": torch.nn.Parameter(block, requires_grad=False),
        "attribute": with_attribute(block.clone()),
        "conjugate": numbers.conj(),
        "negative": numbers.conj().imag,
        "negative ints": torch._neg_view(torch.arange(3)),
        "sparse": block[0, 0].to_sparse(),
        "csr": block[0, 0].to_sparse_csr(),
        "nested": torch.nested.nested_tensor([block[0, 0], block[0, 0, :2]]),
        "quantized": torch.quantize_per_tensor(block, 1.0, 0, torch.qint8),
        "meta": block.to("meta"),
        "subclass": block.as_subclass(Subclass),
        "functional": torch._to_functional_tensor(block),
        "efficient zeros": torch._efficientzerotensor(3),
        "copy on write": block.clone()._lazy_clone(),
        "freed": with_storage_size(block.clone(), 0),
        "freed, with an offset": with_storage_size(block.clone()[1], 0),
        "shrunk": with_storage_size(block.clone(), 479),
        "shrunk, with strides": with_storage_size(block.clone()[:, ::2], 479),
        "shrunk to fit": with_storage_size(block.clone()[0], 240),
        "shared": block.clone().share_memory_(),
    }.items()


def facts(tensor):
    if not isinstance(tensor, torch.Tensor) or tensor.is_nested or tensor.layout != torch.strided:
        return type(tensor).__name__
    dense = tensor.detach().contiguous().flatten()
    torch.save(tensor, io.BytesIO())
    return [
        type(tensor).__name__,
        str(tensor.dtype),
        tensor.shape,
        tensor.stride() if tensor.numel() else None,
        tensor.requires_grad,
        tensor.untyped_storage().resizable(),
        vars(tensor),
        dense.view(torch.uint8).tolist() if tensor.numel() else None,
    ]


def outcome(tree, **options):
    try:
        frame = treepack.pack(tree, **options)
    except treepack.PackError as error:
        return {"refusal": str(error)}
    reads = [
        treepack.unpack(buffer(frame), arrays=arrays, **options)
        for buffer in (bytes, bytearray)
        for arrays in (None, "torch")
    ]
    return {"frame": frame.hex(), "reads": [list(map(facts, read)) for read in reads]}


def outcomes():
    found, plain = {}, torch.ones(3)
    for name, tensor in tensors():
        found[name] = outcome([tensor])
        # The second `plain` comes after an unusual tensor, and must still be tied to the first.
        found[f"{name}, among others"] = outcome([plain, tensor, plain, tensor, *plain.split(1)])
    found["NumPy"] = outcome([np.arange(6).reshape(2, 3).T, np.ones(2, "q"), np.ones(2, ">f4")])
    torch.vmap(lambda row: found.update(batched=outcome([row])) or row)(plain)
    BETWEEN_PROCESSES.set(True)
    found["between processes"] = outcome([plain, plain.clone().share_memory_()])
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    replace_table(sys.argv[1])
    json.dump([lookup.named("torch").exchange is not None, outcomes()], sys.stdout)
