"""Values that every other kind refuses, and cycles, as pickles. Both ends must ask for this."""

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
    default_name,
    describe_class,
    parts,
    quote,
    value_kind,
)
from treepack.errors import PackError, UnpackError

_PREFIX = "pickle:"

_PROTOCOL = 5
# A smaller buffer is copied into the pickle, and so comes back writable.
_LARGE_BUFFER = 4096
# In a stored pickle, the name of a function that gives one of the values stored outside it.
_OUTSIDE = "treepack._kinds.pickled", "tensor"
_PUSH_OUTSIDE = pickle.GLOBAL + "\n".join([*_OUTSIDE, ""]).encode()
_START = pickle.PROTO + bytes([_PROTOCOL])


class Pickler:
    """Pickles the values of one tree. Each object is reduced once, before any is pickled."""

    def __init__(self) -> None:
        # By id: the object, which keeps its id in use, and what reducing it returned or raised.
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
        """All that pickle goes through for `value`, or None if it stores just a name."""
        cls = type(value)
        reducer = self._reducers.get(cls)
        if cls in (FunctionType, pickle.PickleBuffer) or (issubclass(cls, type) and not reducer):
            return None
        try:
            reduced = reducer(value) if reducer else value.__reduce_ex__(_PROTOCOL)
            # The fourth and the fifth are iterators over its items and its entries, if it has any.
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
        # A dict, since the arrays of a list would lie end to end, whatever alignment each needs.
        file, buffers = io.BytesIO(), dict[int, Any]()

        def is_kept_inside(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes < _LARGE_BUFFER:
                return True
            buffers[len(buffers)] = np.frombuffer(raw, np.uint8)
            return False

        pickler = _ReducedPickler(file, _PROTOCOL, buffer_callback=is_kept_inside)
        pickler.reduced, pickler.dispatch_table = self._reduced, self._reducers
        if outside:
            # The pickle starts by putting those values in its memo, as if it had just built them.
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
        return self.dump(_Item(items, index), [items])


class _ReducedPickler(pickle.Pickler):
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
    argument = pickle.BININT + index.to_bytes(4, "little") + pickle.TUPLE1
    return _PUSH_OUTSIDE + argument + pickle.REDUCE + pickle.MEMOIZE + pickle.POP


def _forking_reducers() -> Mapping[type, Callable[[Any], Any]]:
    from multiprocessing.reduction import ForkingPickler

    reducers: Mapping[type, Callable[[Any], Any]] = ForkingPickler(io.BytesIO()).dispatch_table
    return reducers


def _never_split(value: object) -> NoReturn:
    """The encoder has the state from `Pickler.dump`."""
    raise PackError("the tree changed while it was being packed")


def _decode(state: Any) -> Any:
    pickled, buffers, outside = parts(state, "pickle", bytes, dict, list)
    unpickler = _Unpickler(io.BytesIO(pickled), buffers=buffers.values())
    unpickler.outside = outside
    return unpickler.load()


_KIND = value_kind(_PREFIX, _never_split, _decode, feature="pickles", shared=True)
KINDS: dict[type, Kind] = {}


def kind_named(name: str) -> Kind:
    """The rest of the name is the class of the pickled value, which only messages use."""
    return Kind(_KIND.flavor, name, _KIND.split)


def kind_for_read(kind: Kind, options: ReadOptions) -> Kind:
    if not options.allow_pickle:
        raise UnpackError(
            f"this {quote(kind.name.removeprefix(_PREFIX))} was pickled, and unpickling can run "
            "any code: unpack with allow_pickle=True if you trust the frame"
        )
    return _KIND
