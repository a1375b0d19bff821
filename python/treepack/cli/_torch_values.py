"""Safely rebuilding the values other than tensors that a torch checkpoint may hold.

torch's restricted unpickler calls only the functions on an allow-list. NumPy's own unpickling
functions would let a crafted file turn its bytes into object pointers. So the list has stand-ins
for them, which build each value through NumPy's public, checked calls.
"""

from __future__ import annotations

import argparse
import collections
import datetime
import decimal
import fractions
import pathlib
import types
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

from treepack.errors import UnpackError

# Classes whose constructors have no side effects, so a file may call them.
_SAFE_CLASSES: list[type] = [
    *(bool, int, float, str, bytes, list, tuple, dict, frozenset, range, slice),
    *(argparse.Namespace, types.SimpleNamespace, decimal.Decimal, fractions.Fraction, uuid.UUID),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
]
# The flag in a pickled dtype that stands for `align=True`.
_ALIGNED_STRUCT = 0x80


class _Dtype:
    """The stand-in for `np.dtype`. `value` is the real dtype."""

    def __init__(self, code: str, *_: object) -> None:
        self.value: Any = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, order, subarray, names, fields, size, _, flags, *extra = state
        if subarray:
            self.value = np.dtype((subarray[0].value, subarray[1]))
        elif names is not None:
            entries = [fields[name] for name in names]
            layout: Any = {
                "names": names,
                "formats": [entry[0].value for entry in entries],
                "offsets": [entry[1] for entry in entries],
                "titles": [entry[2] if len(entry) > 2 else None for entry in entries],
                "itemsize": size,
            }
            self.value = np.dtype(layout, align=bool(flags & _ALIGNED_STRUCT))
        elif self.value.kind in "mM":
            unit, count, *_ = extra[0][1]
            self.value = np.dtype(f"{order}{self.value.kind}8[{count}{unit.decode()}]")
        else:
            self.value = self.value.newbyteorder(order)


class _Array:
    """The stand-in for `np.ndarray`. `value` is the real array."""

    value: Any

    def __init__(self, *arguments: object) -> None:
        if arguments[:1] != (_Array,):
            raise UnpackError("it holds a NumPy array that NumPy did not pickle")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, content = state
        if dtype.value == np.dtype(object):
            items = np.fromiter(content, object)
            self.value = items.reshape(shape).copy("F" if is_fortran else "C")
        else:
            self.value = _from_bytes(shape, dtype, content, "F" if is_fortran else "C")


def _from_bytes(shape: Any, dtype: _Dtype, content: bytes, order: Any = "C") -> Any:
    if dtype.value.hasobject:
        raise UnpackError("it holds a NumPy value with objects in its fields")
    if not dtype.value.itemsize:
        return np.zeros(shape, dtype.value)
    return np.frombuffer(content, dtype.value).reshape(shape, order=order)


def _scalar(dtype: _Dtype, content: bytes = b"") -> Any:
    return _from_bytes((), dtype, content)[()]


def _path(cls: type[pathlib.PurePath]) -> Callable[..., pathlib.PurePath]:
    """`Path` if `cls` is for this system, or else `cls`: Linux cannot make a `WindowsPath`."""
    return pathlib.Path if isinstance(pathlib.Path(), cls) else cls


class Builder:
    """Gives the unpickler its stand-ins, and then replaces them in the tree that it made."""

    def __init__(self) -> None:
        # Both dicts are keyed by `id`. Each entry starts with the object, which keeps it alive so
        # that its `id` is not reused. The first dict has the result of `finish` for each object.
        self._finished: dict[int, tuple[Any, Any]] = {}
        # For each plain dict or list that is a stand-in, the container that will take its items.
        self._targets: dict[int, tuple[Any, Any]] = {}

    def allowed(self) -> list[tuple[Any, str]]:
        """The allow-list for `safe_globals`: each callable, with the name that pickles use."""
        containers = {
            "collections.defaultdict": self._defaultdict,
            "collections.deque": self._deque,
        }
        return [(call, name) for name, call in (_constructors() | containers).items()]

    # torch's unpickler adds items only to plain dicts and lists, so these two return stand-ins.
    def _defaultdict(self, factory: Any = None) -> Any:
        return self._stand_in({}, collections.defaultdict(factory))

    def _deque(self, items: Any = (), maxlen: int | None = None) -> Any:
        return self._stand_in(list(items), collections.deque(maxlen=maxlen))

    def _stand_in(self, plain: Any, target: Any) -> Any:
        self._targets[id(plain)] = plain, target
        return plain

    def finish(self, value: Any) -> Any:
        """`value`, with every stand-in in it replaced by the real object."""
        if id(value) in self._finished:
            return self._finished[id(value)][1]
        if type(value) in (tuple, set, frozenset):
            self._finished[id(value)] = value, type(value)(map(self.finish, value))
            return self._finished[id(value)][1]
        if isinstance(value, _Dtype):
            return value.value
        if isinstance(value, _Array | list | dict | argparse.Namespace | types.SimpleNamespace):
            return self._finish_in_place(value)
        return value

    def _finish_in_place(self, value: Any) -> Any:
        _, result = self._targets.get(id(value), (value, value))
        result = value.value if isinstance(value, _Array) else result
        # Record the result before visiting the items, since they may form a cycle back to `value`.
        self._finished[id(value)] = value, result
        if isinstance(value, _Array):
            for index in np.ndindex(result.shape) if result.dtype.hasobject else ():
                result[index] = self.finish(result[index])
        elif isinstance(value, list):
            items = list(map(self.finish, value))
            result.clear()
            result.extend(items)
        elif isinstance(value, dict):
            entries = [(self.finish(key), self.finish(item)) for key, item in value.items()]
            result.clear()
            for key, item in entries:
                result[key] = item
        if hasattr(result, "__dict__"):
            self.finish(vars(result))
        return result


def _constructors() -> dict[str, Any]:
    names: dict[str, Any] = {f"{cls.__module__}.{cls.__name__}": cls for cls in _SAFE_CLASSES}
    names |= {"numpy.dtype": _Dtype, "numpy.ndarray": _Array}
    # NumPy 2 renamed `numpy.core` to `numpy._core`.
    for module in "numpy.core.multiarray", "numpy._core.multiarray":
        names |= {f"{module}._reconstruct": _Array, f"{module}.scalar": _scalar}
    # Python 3.13 pickles paths under `pathlib._local`.
    for module in "pathlib", "pathlib._local":
        for system, cls in ("Posix", pathlib.PurePosixPath), ("Windows", pathlib.PureWindowsPath):
            names |= {f"{module}.Pure{system}Path": cls, f"{module}.{system}Path": _path(cls)}
    names["torch.torch_version.TorchVersion"] = str
    return names
