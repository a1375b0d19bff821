"""PyTorch: tensors as leaves, and batches from DataLoader workers through shared memory."""

from treepack.torch import _values  # noqa: F401 (it registers its types)
from treepack.torch._loader import collate

__all__ = ["collate"]
