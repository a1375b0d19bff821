"""The value rule for trees that hold tensors."""

from collections.abc import Mapping, Sequence

import torch

from support.compare import assert_same
from treepack import Ragged


def assert_same_batch(actual, expected):
    assert_same(_without_tensors(actual), _without_tensors(expected))


def _without_tensors(tree):
    if isinstance(tree, torch.Tensor):
        # NumPy lacks bfloat16, which float32 holds exactly.
        values = tree.float() if tree.dtype == torch.bfloat16 else tree
        return type(tree), tree.dtype, values.numpy(force=True)
    if isinstance(tree, Ragged):
        return Ragged, _without_tensors(tree.values), tree.offsets
    if isinstance(tree, Mapping):
        return type(tree), {key: _without_tensors(value) for key, value in tree.items()}
    if isinstance(tree, Sequence) and not isinstance(tree, str | bytes):
        return type(tree), list(map(_without_tensors, tree))
    return tree
