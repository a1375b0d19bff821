"""PyTorch: tensors as leaves, and batches from DataLoader workers through shared memory."""
