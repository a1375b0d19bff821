"""PyTorch: tensors as leaves, and batches from DataLoader workers through shared memory."""

from treepack.torch._loader import collate

__all__ = ["collate"]
