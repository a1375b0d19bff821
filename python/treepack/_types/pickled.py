"""Pickles cycles, and the values that every other kind refuses, under `allow_pickle=True`.

The state of a pickled value has three parts: the pickle, its large buffers, and a list of *outside*
values. Those are the arrays and other objects in it that the codec stores itself, so that they stay
zero-copy or shared with the rest of the tree. The pickle refers to them by index.
"""

from __future__ import annotations

import copyreg
import functools
import io
import operator
import pickle
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, NoReturn

import numpy as np

from treepack._arrays.library import BETWEEN_PROCESSES
from treepack._arrays.lookup import imported_classes
from treepack._types.kind import (
    Kind,
    ReadOptions,
    checked_tuple,
    default_name,
    describe_class,
    quote,
    value_kind,
)
from treepack.errors import PackError, UnpackError

_PREFIX = "pickle:"

_PROTOCOL = 5
# A smaller buffer is copied into the pickle, and so comes back writable.
_LARGE_BUFFER = 4096
# The module and name by which a stored pickle calls for an outside value. No such function exists:
# `_Unpickler` intercepts the name. It is part of the format, and must never change.
_OUTSIDE = "treepack._kinds.pickled", "tensor"
_PUSH_OUTSIDE = pickle.GLOBAL + "\n".join([*_OUTSIDE, ""]).encode()
_START = pickle.PROTO + bytes([_PROTOCOL])


class Pickler:
    """Pickles the values of one tree.

    The encoder first calls `reduce` on each object, to find what the object refers to. `dump`
    reuses those results, so that no `__reduce__` method runs twice.
    """

    def __init__(self) -> None:
        # Maps an object's id to the object and to what reducing it returned or raised. Holding the
        # object keeps its id from being reused.
        self._reduced: dict[int, tuple[object, Any]] = {}
        self._reducers: Mapping[type, Callable[[Any], Any]] = copyreg.dispatch_table
        if BETWEEN_PROCESSES.get():
            self._reducers = _forking_reducers()

    @functools.cached_property
    def array_classes(self) -> Mapping[type, int]:
        return imported_classes()

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def kind_of(cls: type) -> Kind:
        return _KIND._replace(name=_PREFIX + default_name(cls))

    def reduce(self, value: Any) -> tuple[Any, ...] | None:
        """The objects that pickle will visit for `value`, or None if it stores just a name."""
        cls = type(value)
        reducer = self._reducers.get(cls)
        if cls in (FunctionType, pickle.PickleBuffer) or (issubclass(cls, type) and not reducer):
            return None
        try:
            reduced = reducer(value) if reducer else value.__reduce_ex__(_PROTOCOL)
            # The fourth and fifth items, if any, are iterators over list items and dict entries.
            # Turn them into lists, since both the encoder and `dump` will read them.
            if (
                isinstance(reduced, tuple)
                and len(reduced) == 5
                and reduced[3] is reduced[4] is None
            ):
                reduced = reduced[:3]
            elif isinstance(reduced, tuple):
                items = (part if part is None else list(part) for part in reduced[3:5])
                reduced = *reduced[:3], *items, *reduced[5:]
        except MemoryError:
            raise
        except Exception as error:
            reduced = error
        self._reduced[id(value)] = value, reduced
        if isinstance(reduced, str):
            return None
        return reduced if isinstance(reduced, tuple) else ()

    def dump(self, root: object, outside: list[Any]) -> tuple[bytes, dict[int, Any], list[Any]]:
        """The state that stores `root`, with references in place of the `outside` values."""
        # The buffers go in a dict, which aligns each. The arrays of a list are stored end to end.
        file, buffers = io.BytesIO(), dict[int, Any]()

        def is_kept_inside(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes < _LARGE_BUFFER:
                return True
            buffers[len(buffers)] = np.frombuffer(raw, np.uint8)
            return False

        pickler = _ReducedPickler(file, _PROTOCOL, buffer_callback=is_kept_inside)
        pickler.reduced, pickler.dispatch_table = self._reduced, self._reducers
        if outside:
            # Start the pickle with opcodes that put the outside values in its memo. The pickler
            # then refers to them as it does to any object that it has already written.
            file.write(_START + b"".join(map(_memoize_outside, range(len(outside)))))
            pickler.memo = {id(value): (index, value) for index, value in enumerate(outside)}
        try:
            pickler.dump(root)
        except MemoryError:
            raise
        except Exception as error:
            raise PackError(
                f"cannot pack or pickle this {describe_class(type(root))} ({error}): "
                "call treepack.register with encode and decode hooks"
            ) from error
        return file.getvalue(), buffers, outside

    def dump_item(self, items: tuple[Any, ...], index: int) -> Any:
        """The state that stores `items[index]`, where the tuple `items` is an outside value."""
        return self.dump(_Item(items, index), [items])


class _ReducedPickler(pickle.Pickler):
    """Replays the results of `Pickler.reduce` instead of reducing each object again."""

    reduced: dict[int, tuple[object, Any]]

    def reducer_override(self, value: Any) -> Any:
        _, reduced = self.reduced.get(id(value), (value, NotImplemented))
        if isinstance(reduced, Exception):
            raise reduced
        if isinstance(reduced, tuple) and len(reduced) > 3:
            items = (part if part is None else iter(part) for part in reduced[3:5])
            return *reduced[:3], *items, *reduced[5:]
        return reduced


class _Item:
    """Pickles as the expression `items[index]`."""

    def __init__(self, items: tuple[Any, ...], index: int) -> None:
        self._arguments = items, index

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, self._arguments


class _Unpickler(pickle.Unpickler):
    outside: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == _OUTSIDE:
            return self.outside.__getitem__
        return super().find_class(module, name)


def _memoize_outside(index: int) -> bytes:
    """Pickle opcodes that fetch an outside value and store it in the memo."""
    argument = pickle.BININT + index.to_bytes(4, "little") + pickle.TUPLE1
    return _PUSH_OUTSIDE + argument + pickle.REDUCE + pickle.MEMOIZE + pickle.POP


def _forking_reducers() -> Mapping[type, Callable[[Any], Any]]:
    """The reducers that multiprocessing uses, which can send sockets and shared tensors."""
    from multiprocessing.reduction import ForkingPickler

    reducers: Mapping[type, Callable[[Any], Any]] = ForkingPickler(io.BytesIO()).dispatch_table
    return reducers


def _never_split(value: object) -> NoReturn:
    """The encoder gets each state from `Pickler.dump`, so this runs only if the tree changed."""
    raise PackError("the tree changed while it was being packed")


def _decode(state: Any) -> Any:
    pickled, buffers, outside = checked_tuple(state, "pickle", bytes, dict, list)
    unpickler = _Unpickler(io.BytesIO(pickled), buffers=buffers.values())
    unpickler.outside = outside
    return unpickler.load()


_KIND = value_kind(_PREFIX, _never_split, _decode, feature="pickles", shared=True)
KINDS: dict[type, Kind] = {}


def kind_named(name: str) -> Kind:
    """After the prefix comes the class of the pickled value, which only messages use."""
    return Kind(_KIND.flavor, name, _KIND.split)


def kind_for_read(kind: Kind, options: ReadOptions) -> Kind:
    if not options.allow_pickle:
        raise UnpackError(
            f"this {quote(kind.name.removeprefix(_PREFIX))} was pickled, and unpickling can run "
            "any code: unpack with allow_pickle=True if you trust the frame"
        )
    return _KIND
