"""Dividing an epoch among ranks, so that each reads a few shards at a time."""

from __future__ import annotations

import hashlib
import itertools
import operator
from collections.abc import Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch.distributed
import torch.utils.data
from numpy.typing import NDArray

from treepack.dataset import Dataset
from treepack.torch._shuffle import shuffled

# How many indices are computed at a time.
_CHUNK = 1 << 14


class _Piece(NamedTuple):
    """The part of a shard that one rank reads: `size` samples, after `skipped` of other ranks'."""

    shard: int
    skipped: int
    size: int


# It uses nothing of its base class. Lightning would divide any other sampler among the ranks again.
class Sampler(torch.utils.data.DistributedSampler):  # type: ignore[misc]
    """The indices of one rank's share of an epoch, in memory that does not grow with the samples.

    It shuffles the shards, deals them out to the ranks, and then shuffles the samples within each
    `window` of them. Every rank gets as many samples, so a rank may repeat one. Call `set_epoch`
    before each epoch, for a new order.

    `data` is a `Dataset`. Anything else that has a length counts as one shard. `rank` and
    `world_size` default to those of `torch.distributed`, if it is initialized.
    """

    def __init__(
        self,
        data: Sized,
        *,
        seed: int = 0,
        shuffle: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        window: int = 8,
    ) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            rank = torch.distributed.get_rank() if rank is None else rank
            world_size = torch.distributed.get_world_size() if world_size is None else world_size
        if (rank is None) != (world_size is None):
            raise ValueError("pass both rank and world_size, or initialize torch.distributed first")
        self._world_size = _checked("world_size", 1 if world_size is None else world_size, 1)
        self._rank = _checked("rank", rank or 0, 0, self._world_size - 1)
        self._seed, self._shuffles = operator.index(seed), bool(shuffle)
        self._window = _checked("window", window, 1)
        self._sizes = data._shard_sizes() if isinstance(data, Dataset) else [len(data)]
        self._starts = [0, *itertools.accumulate(self._sizes)]
        self._epoch = 0
        # How many of the epoch's indices have been given, and whether the next pass goes on there.
        self._position, self._resumes = 0, False

    def __len__(self) -> int:
        return -(-self._starts[-1] // self._world_size)

    def __iter__(self) -> Iterator[int]:
        # A generator, so that an iterator which a loader makes and never uses changes nothing.
        start = self._position if self._resumes else 0
        self._position, self._resumes = start, False
        for chunk in self._chunks(self._epoch, start):
            for index in chunk.tolist():
                self._position += 1
                yield index

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. A state that was loaded for this epoch stays in effect."""
        if (epoch := _checked("epoch", epoch, 0)) != self._epoch or not self._resumes:
            self._epoch, self._position, self._resumes = epoch, 0, False

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """The epoch and the position in it, which every rank can load.

        The position is the number of indices that have been given. A `DataLoader` with workers asks
        for them early, so pass as `consumed` how many samples of the epoch this rank has used.
        """
        position = self._position if consumed is None else consumed
        position = _checked("consumed", position, 0, len(self))
        return {"epoch": self._epoch, "position": position, **self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass give the rest of the saved epoch."""
        for name, own in self._settings().items():
            if state[name] != own:
                raise ValueError(
                    f"the state was saved with {name}={state[name]!r}, and this sampler has "
                    f"{own!r}, which gives another order: use set_epoch to start a new epoch"
                )
        epoch = _checked("epoch", state["epoch"], 0)
        position = _checked("position", state["position"], 0, len(self))
        self._epoch, self._position, self._resumes = epoch, position, True

    def _settings(self) -> dict[str, Any]:
        """All that decides the order, besides the epoch and the rank."""
        return {
            "samples": self._starts[-1],
            "shard_sizes": hashlib.shake_128(repr(self._sizes).encode()).hexdigest(8),
            "seed": self._seed,
            "shuffle": self._shuffles,
            "world_size": self._world_size,
            "window": self._window,
        }

    def _chunks(self, epoch: int, start: int) -> Iterator[NDArray[np.int64]]:
        """This rank's indices from position `start` on."""
        windows = self._windows(epoch)
        sizes = [sum(piece.size for piece in window) for window in windows]
        needs_one_more = start <= sum(sizes) < len(self)
        for window, size in zip(windows, sizes, strict=True):
            for first in range(start, size, _CHUNK):
                yield self._indices(epoch, window, np.arange(first, min(first + _CHUNK, size)))
            start = max(0, start - size)
        if needs_one_more:
            # One from the last window, whose shards are still cached.
            yield self._indices(epoch, windows[-1], np.arange(1))

    def _windows(self, epoch: int) -> list[list[_Piece]]:
        """This rank's share of the shuffled shards, in groups of about equally many."""
        count = self._starts[-1]
        begin = count * self._rank // self._world_size
        # With more ranks than samples, some have no sample of their own.
        end = max(begin + 1, count * (self._rank + 1) // self._world_size)
        shards = len(self._sizes)
        pieces, at = [], 0
        for shard in self._shuffled(np.arange(shards), shards, epoch, "shards").tolist():
            first, last = max(at, begin), min(at + self._sizes[shard], end)
            if first < last:
                pieces.append(_Piece(shard, first - at, last - first))
            at += self._sizes[shard]
        groups = -(-len(pieces) // self._window)
        bounds = [len(pieces) * group // groups for group in range(groups)]
        return [pieces[first:last] for first, last in itertools.pairwise([*bounds, len(pieces)])]

    def _indices(
        self, epoch: int, window: list[_Piece], positions: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """The samples at `positions` of a window's order."""
        bounds = np.cumsum([0, *(piece.size for piece in window)])
        rows = self._shuffled(positions, int(bounds[-1]), epoch, self._rank, window[0].shard)
        holders = np.searchsorted(bounds, rows, side="right") - 1
        rows -= bounds[holders]
        # Only the ends of a window can be shards that several ranks read. Each rank takes its own
        # stretch of one order of such a shard, so that no rank gets only neighbouring samples.
        for number in {0, len(window) - 1}:
            shard, skipped, size = window[number]
            if size < self._sizes[shard]:
                own = holders == number
                rows[own] = self._shuffled(rows[own] + skipped, self._sizes[shard], epoch, shard)
        starts = np.array([self._starts[piece.shard] for piece in window])
        indices: NDArray[np.int64] = starts[holders] + rows
        return indices

    def _shuffled(
        self, positions: NDArray[np.int64], size: int, *key: int | str
    ) -> NDArray[np.int64]:
        return shuffled(positions, size, self._seed, *key) if self._shuffles else positions


def _checked(name: str, value: Any, least: int, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if number < least or (most is not None and number > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {bounds}, not {number}")
    return number
