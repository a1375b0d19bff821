"""Messages that their sender writes in place."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Iterable
from typing import Any, NoReturn, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from treepack import _native
from treepack._arrays.library import NOWHERE, Description, Style
from treepack.errors import PackError

# In place of addresses, so that no two blanks are taken for one array.
_numbers = itertools.count(1)


class Blank:
    """In the tree of `reserve`, an array that is yet to be written."""

    __slots__ = ("_shape", "_style")

    def __init__(self, shape: SupportsIndex | Iterable[SupportsIndex], dtype: DTypeLike) -> None:
        sizes = shape if isinstance(shape, Iterable) else [shape]
        self._shape, own = tuple(map(operator.index, sizes)), np.dtype(dtype)
        if min(self._shape, default=0) < 0:
            raise ValueError(f"a Blank cannot have the shape {self._shape}")
        if own.hasobject:
            raise TypeError(f"items of dtype {own} are pointers, and cannot be in shared memory")
        self._shape += own.shape
        self._style = Style(0, own.base, NOWHERE)

    def __repr__(self) -> str:
        return f"Blank({self._shape}, {str(self._style.dtype)!r})"

    def __reduce__(self) -> NoReturn:
        raise PackError("a Blank has no content: it belongs in the tree of `reserve`")


def describe(blanks: list[Blank]) -> list[Description]:
    return [(blank, next(_numbers), blank._shape, None, blank._style) for blank in blanks]


class Reserved:
    __slots__ = ("_arguments", "_arrays", "_reservation")

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments
        self._reservation: _native.Reservation | None = None

    def __enter__(self) -> Any:
        if self._reservation is not None:
            raise ValueError("this reservation is open already: call reserve again")
        self._reservation, tree = _native.Reservation.of(*self._arguments)
        self._arrays = _arrays_in(tree)
        return tree

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        reservation, self._reservation = self._reservation, None
        # A late write would change the message under its receiver.
        while self._arrays:
            self._arrays.pop().setflags(False)
        if kind is None and reservation is not None:
            reservation.send()


def _arrays_in(tree: Any) -> list[Any]:
    arrays, pending, opened = [], [tree], set()
    while pending:
        value = pending.pop()
        if type(value) is np.ndarray:
            arrays.append(value)
        elif isinstance(value, int | float | str) or id(value) in opened:
            continue
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
        elif dataclasses.is_dataclass(value):
            pending += (getattr(value, field.name, None) for field in dataclasses.fields(value))
        # What was pickled may hold a cycle.
        opened.add(id(value))
    return arrays
