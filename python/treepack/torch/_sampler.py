"""Dividing an epoch among ranks, so that each reads a few shards at a time."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch.distributed
import torch.utils.data
from numpy.typing import NDArray

from treepack._options import checked_integer
from treepack.dataset import Dataset
from treepack.torch._shuffle import shuffled

# How many indices are computed at a time.
_CHUNK = 1 << 14


class _Piece(NamedTuple):
    """The `size` samples of a shard that one rank reads. In the shard's shuffled order, they follow
    the `skipped` samples that lower ranks read."""

    shard: int
    skipped: int
    size: int


# Lightning divides a sampler among the ranks again unless it is an instance of this base class.
class Sampler(torch.utils.data.DistributedSampler):  # type: ignore[misc]
    """The indices of one rank's share of an epoch, in memory that does not grow with the samples.

    It shuffles the shards, lays them end to end, and cuts that line into an equal share for each
    rank, which may repeat one sample. Then it shuffles the samples within each `window` of a rank's
    shards. Call `set_epoch` before each epoch, for a new order. For a remote dataset, it fetches
    each window's shards while the one before is being read.

    `data` is a `Dataset`. Anything else that has a length counts as one shard. `rank` and
    `world_size` default to those of `torch.distributed`, once that is initialized.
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
        if isinstance(data, str | bytes):
            raise TypeError(f"data is a Dataset and not a path: pass Dataset({data!r})")
        if (rank is None) != (world_size is None):
            raise ValueError("pass both rank and world_size, or neither")
        self._place: tuple[int, int] | None = None
        if world_size is not None:
            world_size = checked_integer("world_size", world_size, 1)
            self._place = checked_integer("rank", rank, 0, world_size - 1), world_size
        self.seed, self.shuffle, self.epoch = checked_integer("seed", seed, 0), bool(shuffle), 0
        self._window = checked_integer("window", window, 1)
        self._sizes = data._shard_sizes() if isinstance(data, Dataset) else [len(data)]
        self._starts = [0, *itertools.accumulate(self._sizes)]
        selected = data._selection_bytes() if isinstance(data, Dataset) else b""
        self._digest = hashlib.shake_128(repr(self._sizes).encode() + selected).hexdigest(8)
        self._data = data if isinstance(data, Dataset) else None
        # The loaded position by its epoch. A pass that reaches the end uses it up, until the next
        # `set_epoch`: a loader's workers may have run ahead during a mere look at one batch.
        self._loaded: dict[int, int] = {}
        self._is_used_up = False

    @property
    def rank(self) -> int:
        return self._find_place()[0]

    @property
    def world_size(self) -> int:
        return self._find_place()[1]

    # The base class's name for it.
    num_replicas = world_size

    def _find_place(self) -> tuple[int, int]:
        """Looked up late, since a trainer may start the ranks after the sampler is made."""
        distributed = torch.distributed
        if self._place is None and distributed.is_available() and distributed.is_initialized():
            self._place = distributed.get_rank(), distributed.get_world_size()
        return self._place or (0, 1)

    def __len__(self) -> int:
        return -(-self._starts[-1] // self.world_size)

    def __iter__(self) -> Iterator[int]:
        if self._find_place() != self._place and os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
            raise RuntimeError(
                "WORLD_SIZE is set and torch.distributed is not initialized, so every rank would "
                "get all the samples: call init_process_group, or pass rank and world_size"
            )
        start = 0 if self._is_used_up else self._loaded.get(self.epoch, 0)
        for chunk in self._chunks(self.epoch, start):
            yield from chunk.tolist()
        self._is_used_up = True

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. A state that was loaded for this epoch stays in effect."""
        self.epoch, self._is_used_up = checked_integer("epoch", epoch, 0), False

    def state_dict(self, consumed: int) -> dict[str, Any]:
        """The epoch and the position in it, which every rank can load.

        `consumed` is how many samples of the epoch this rank has used. The sampler cannot know
        that, since a `DataLoader` with workers asks for its indices early.
        """
        # Steps times the batch size passes the end after a short last batch.
        position = min(checked_integer("consumed", consumed, 0), len(self))
        return {"epoch": self.epoch, "position": position, **self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass give the rest of the saved epoch, or the next one if that is over."""
        for name, own in self._settings().items():
            if (saved := state.get(name)) != own:
                raise ValueError(
                    f"the state was saved with {name}={saved!r}, and this sampler has {own!r}, "
                    "which gives another order: use set_epoch to start a new epoch"
                )
        epoch = checked_integer("epoch", state["epoch"], 0)
        position = checked_integer("position", state["position"], 0, len(self))
        self._loaded, self._is_used_up = {epoch: position}, False
        # Lightning starts a loader's workers before it calls `set_epoch` for the next epoch.
        self.epoch = epoch + 1 if position == len(self) else epoch

    def _settings(self) -> dict[str, Any]:
        """All that decides the order, besides the epoch and the rank."""
        return {
            "samples": self._starts[-1],
            "shards_and_selection": self._digest,
            "seed": self.seed,
            "shuffle": self.shuffle,
            "world_size": self.world_size,
            "window": self._window,
        }

    def _chunks(self, epoch: int, start: int) -> Iterator[NDArray[np.int64]]:
        """This rank's indices from position `start` on."""
        windows = self._windows(epoch)
        sizes = [sum(piece.size for piece in window) for window in windows]
        needs_one_more = start <= sum(sizes) < len(self)
        for number, (window, size) in enumerate(zip(windows, sizes, strict=True)):
            if start < size and self._data is not None:
                pieces = itertools.chain.from_iterable(windows[number : number + 2])
                self._data._prefetch([piece.shard for piece in pieces])
            for first in range(start, size, _CHUNK):
                yield self._indices(epoch, window, np.arange(first, min(first + _CHUNK, size)))
            start = max(0, start - size)
        if needs_one_more:
            # The repeated sample comes from the last window, whose shards are still cached.
            yield self._indices(epoch, windows[-1], np.arange(1))

    def _windows(self, epoch: int) -> list[list[_Piece]]:
        """This rank's share of the shuffled shards, in windows of about equally many shards."""
        count = self._starts[-1]
        begin = count * self.rank // self.world_size
        # With more ranks than samples, some have no sample of their own.
        end = max(begin + 1, count * (self.rank + 1) // self.world_size)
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
        rows = self._shuffled(positions, int(bounds[-1]), epoch, self.rank, window[0].shard)
        holders = np.searchsorted(bounds, rows, side="right") - 1
        rows -= bounds[holders]
        # Only the first or the last shard can be one that other ranks read too. They all shuffle it
        # alike and take disjoint slices, so that no rank gets only neighbouring samples.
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
        return shuffled(positions, size, self.seed, *key) if self.shuffle else positions
