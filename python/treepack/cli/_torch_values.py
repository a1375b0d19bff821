"""The values beside tensors that a torch checkpoint may hold, and how to build them safely.

torch's restricted unpickler calls only what it is given. NumPy's own constructors would let a file
turn its bytes into pointers, so the unpickler gets stand-ins that use the checked, public calls.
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

# Building one of these does nothing but store its arguments.
_HARMLESS: list[type] = [
    *(bool, int, float, str, bytes, list, tuple, dict, frozenset, range, slice),
    *(argparse.Namespace, types.SimpleNamespace, decimal.Decimal, fractions.Fraction, uuid.UUID),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
]
_ALIGNED_STRUCT = 0x80


class _Dtype:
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
    """A path of another kind of system can only be a pure one."""
    return pathlib.Path if isinstance(pathlib.Path(), cls) else cls


class Builder:
    """Gives the unpickler its stand-ins, and then replaces them in the tree that it made."""

    def __init__(self) -> None:
        # Both are by `id`, and hold the object itself too, so that the `id` stays its own.
        self._finished: dict[int, tuple[Any, Any]] = {}
        self._targets: dict[int, tuple[Any, Any]] = {}

    def allowed(self) -> list[tuple[Any, str]]:
        """What to call, with the name that it has in a pickle."""
        containers = {
            "collections.defaultdict": self._defaultdict,
            "collections.deque": self._deque,
        }
        return [(call, name) for name, call in (_calls() | containers).items()]

    # torch fills only plain dicts and lists.
    def _defaultdict(self, factory: Any = None) -> Any:
        return self._stand_in({}, collections.defaultdict(factory))

    def _deque(self, items: Any = (), maxlen: int | None = None) -> Any:
        return self._stand_in(list(items), collections.deque(maxlen=maxlen))

    def _stand_in(self, plain: Any, target: Any) -> Any:
        self._targets[id(plain)] = plain, target
        return plain

    def finish(self, value: Any) -> Any:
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
        # Noted before its items, which may lead back to it.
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


def _calls() -> dict[str, Any]:
    names: dict[str, Any] = {f"{cls.__module__}.{cls.__name__}": cls for cls in _HARMLESS}
    names |= {"numpy.dtype": _Dtype, "numpy.ndarray": _Array}
    # The modules of NumPy 1 and 2.
    for module in "numpy.core.multiarray", "numpy._core.multiarray":
        names |= {f"{module}._reconstruct": _Array, f"{module}.scalar": _scalar}
    # Python 3.13 has the second.
    for module in "pathlib", "pathlib._local":
        for system, cls in ("Posix", pathlib.PurePosixPath), ("Windows", pathlib.PureWindowsPath):
            names |= {f"{module}.Pure{system}Path": cls, f"{module}.{system}Path": _path(cls)}
    names["torch.torch_version.TorchVersion"] = str
    return names
