"""A `collate_fn` that carries batches from DataLoader workers through shared memory."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import default_convert, get_worker_info

from treepack.channel._pool import BlockPool, Ticket
from treepack.codec import pack
from treepack.torch._batching import collate_samples
from treepack.torch._layout import Layout
from treepack.torch._samples import convert_sample

# What can hold the samples of a batch. Anything else, such as a dict, is one sample.
_BATCHES: Any = list, Sequence, np.ndarray, torch.Tensor


def collate(
    fn: Callable[[Any], Any] | None = None,
    *,
    ragged: bool | Collection[Hashable] = False,
    pad: Any = None,
) -> Callable[[Any], Any]:
    """A `collate_fn` for `DataLoader` that sends each batch through reused shared memory.

    The batch is what `fn(samples)` returns. With no `fn`, it is what torch's `default_collate`
    gives, so rows of different lengths are an error. `ragged=True` makes a `Ragged` of each field
    of arrays or of lists of numbers, and a collection of names does so for those fields. `pad` is a
    fill value, or a dict of field name to fill value: those fields are dense tensors, padded to the
    batch's longest row.

    Give the result to the loader as it is: in a worker it returns a ticket, not the batch.
    """
    if fn is not None and not callable(fn):
        raise TypeError(f"fn must be callable or None, not {type(fn).__name__}")
    layout = Layout.of(ragged, pad)
    if fn is not None and (layout.ragged or layout.named):
        raise ValueError("ragged and pad apply only without fn, which makes the batch itself")
    return fn if isinstance(fn, _Collate) else _Collate(fn, ragged, pad)


class _Collate:
    def __init__(self, fn: Callable[[Any], Any] | None, ragged: Any, pad: Any = None) -> None:
        self._fn, self._ragged, self._pad = fn, ragged, pad
        self._layout = Layout.of(ragged, pad)
        # A worker can have no workers, so a loader made inside one keeps its batches there.
        self._is_outermost = get_worker_info() is None
        self._pool = BlockPool() if self._is_outermost and sys.platform == "linux" else None
        self._swept = False

    def __call__(self, samples: Any) -> Any:
        batch = self._batch(samples)
        if not self._is_outermost or get_worker_info() is None:
            return batch
        if self._pool is None:
            # Through the loader's own queue, as one frame.
            ticket = Ticket(pack(batch, allow_pickle=True))
        else:
            ticket = self._park(self._pool, batch)
        # Looking for device arrays slows a small batch. Packing one would have loaded this module.
        return _Sent(ticket, "source" if "treepack.cuda" in sys.modules else "cpu")

    def _park(self, pool: BlockPool, batch: Any) -> Ticket:
        if not self._swept:
            # An epoch that was left early never read the tickets that it had prefetched.
            pool.discard_orphans()
            self._swept = True
        return pool.put(batch, allow_pickle=True)

    def _batch(self, samples: Any) -> Any:
        if self._fn is not None:
            return convert_sample(samples) if self._fn is default_convert else self._fn(samples)
        if not isinstance(samples, _BATCHES):
            return convert_sample(samples)
        layout = self._layout._replace(met=set()) if self._layout.named else self._layout
        return collate_samples(samples, layout) if len(samples) else samples

    def __reduce_ex__(self, protocol: Any) -> Any:
        if get_spawning_popen() is not None:
            return super().__reduce_ex__(protocol)
        # Not on its way to a child process: a checkpoint or another machine needs its own pool.
        return _Collate, (self._fn, self._ragged, self._pad)


class _Sent:
    """A batch that has been packed. Unpickling this gives the batch."""

    __slots__ = ("_arguments",)

    def __init__(self, ticket: Ticket, device: str) -> None:
        self._arguments = ticket.content, device

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, self._arguments

    def __repr__(self) -> str:
        return "<a batch on its way out of a worker: treepack.torch.collate must be outermost>"


def _receive(content: Any, device: str) -> Any:
    try:
        return Ticket(content).redeem(device=device, allow_pickle=True)
    except Exception:
        # Raising here would lose the batch's turn and end the pin thread. The loader raises this
        # in order, as it does a worker's errors.
        return ExceptionWrapper(where="while unpacking a batch from a DataLoader worker")
