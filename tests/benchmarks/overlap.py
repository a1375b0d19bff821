"""Training loops that differ only in how each batch gets to the device."""

from functools import partial

import torch

import treepack
from treepack.cuda import pinned_buffer

PRODUCTS_IN_A_STEP = 4


def loops(shape, side, steps):
    """Functions that each run `steps` steps, and return the sum of all the batches.

    A batch has `shape`, and starts in pinned memory. A step multiplies square matrices of `side`.
    """
    host, weights = torch.ones(shape).pin_memory(), torch.eye(side).cuda()
    frame, resident, copier = pinned_buffer(host.nbytes + 4096), host.cuda(), torch.cuda.Stream()
    treepack.pack_into(host, frame)

    def on_a_side_stream():
        with torch.cuda.stream(copier):
            batch = host.cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(copier)
        batch.record_stream(torch.cuda.current_stream())
        return batch

    def train(next_batch):
        total = torch.zeros((), dtype=torch.float64, device="cuda")
        for _ in range(steps):
            total += next_batch().sum(dtype=torch.float64)
            for _ in range(PRODUCTS_IN_A_STEP):
                torch.mm(weights, weights)
        return total.item()

    sources = {
        "treepack, non_blocking": partial(treepack.unpack, frame, device="cuda", non_blocking=True),
        "treepack": partial(treepack.unpack, frame, device="cuda"),
        "torch, non_blocking": partial(host.cuda, non_blocking=True),
        "torch, on a side stream": on_a_side_stream,
        "no upload": lambda: resident,
    }
    return {name: partial(train, source) for name, source in sources.items()}
