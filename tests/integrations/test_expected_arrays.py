"""`type=` with the arrays of torch and JAX."""

import subprocess
import sys
from typing import Annotated, Any

import jax
import numpy as np
import pytest
import torch

from treepack import Array, Ragged, UnpackError, pack, unpack

Weights = dict[str, Annotated[torch.Tensor, Array(torch.bfloat16)]]


def test_a_state_dict_is_a_dict_of_tensors():
    state = torch.nn.Linear(2, 3).bfloat16().state_dict()
    back = unpack(pack(state), type=Weights)
    assert list(back) == list(state) and torch.equal(back["bias"], state["bias"])
    with pytest.raises(UnpackError, match=r'\["bias"\]: .* a torch.Tensor of dtype float32'):
        unpack(pack(state | {"bias": torch.zeros(3)}), type=Weights)


@pytest.mark.parametrize(("name", "cls"), [("torch", torch.Tensor), ("jax", jax.Array)])
def test_only_the_option_converts_an_array(name, cls):
    frame = pack(np.zeros(2, "f4"))
    array = unpack(frame, type=cls, arrays=name)
    assert isinstance(array, cls)
    assert isinstance(unpack(pack(array), type=cls), cls)
    assert isinstance(unpack(frame, type=Any, arrays=name), cls)
    assert unpack(pack(np.array(["a"])), type=np.ndarray, arrays=name) == ["a"]
    refused = [(frame, cls, None), (frame, np.ndarray, name), (pack(array), Any, None)]
    with pytest.raises(UnpackError, match="as arrays= converts it"):
        unpack(frame, type=np.ndarray, arrays=name)
    # Neither library has arrays of strings.
    for each, annotation, arrays in [*refused, (pack(np.array(["a"])), cls, name)]:
        with pytest.raises(UnpackError, match="expected"):
            unpack(each, type=annotation, arrays=arrays)


def test_a_ragged_may_hold_the_tensors_that_the_type_names():
    frame = pack((Ragged.from_arrays([torch.zeros(2)]), None))
    assert unpack(frame, type=tuple[Ragged, torch.Tensor | None])[0].values.shape == (2,)
    with pytest.raises(UnpackError, match="found a torch.Tensor"):
        unpack(frame, type=tuple[Ragged, None])


SERVER = """
import sys, typing, treepack
frame = sys.stdin.buffer.read()
assert treepack.unpack(frame, type=typing.TypedDict("Request", {"id": int})) == {"id": 1}
try:
    treepack.unpack(frame, type=typing.Any)
except treepack.UnpackError:
    sys.exit("torch" in sys.modules)
sys.exit("it was taken")
"""


def test_a_tensor_in_a_frame_imports_nothing():
    frame = pack({"id": 1, "extra": torch.zeros(1)})
    subprocess.run([sys.executable, "-c", SERVER], input=frame, check=True)
