"""The value rule as an assertion: equal, and of the same type, all the way down."""

import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import random
import struct
import types

import numpy as np

from treepack.ragged import Ragged

_EXCEPTION_MEMBERS = (
    *("errno", "strerror", "filename", "name", "path", "value", "code", "msg", "lineno", "text"),
    *("encoding", "object", "start", "end", "reason", "message", "exceptions"),
)


# On Windows, C's `int` is a second class for 32-bit numbers. Frames do not tell the two apart.
_ALIASES = {
    cls(np.dtype(code)): cls(np.dtype(np.dtype(code).name))
    for code in "iI"
    for cls in (type, lambda dtype: dtype.type)
}


def stored_class(cls):
    return _ALIASES.get(cls, cls)


def assert_same(actual, expected, path="tree"):
    """Fail unless `actual` is indistinguishable from `expected`. Floats match bit for bit."""
    classes = stored_class(type(actual)), stored_class(type(expected))
    assert classes[0] is classes[1], f"{path}: {classes[0]} is not {classes[1]}"
    if isinstance(expected, np.ndarray | np.generic) and expected is not np.ma.masked:
        _assert_same_array(actual, expected, path)
        return
    parts = _parts(expected)
    if parts is None:
        assert _identity(actual) == _identity(expected), f"{path}: {actual!r} != {expected!r}"
        return
    found = _parts(actual)
    assert len(found) == len(parts), f"{path}: {len(found)} parts, not {len(parts)}"
    for (_, mine), (step, theirs) in zip(found, parts, strict=True):
        assert_same(mine, theirs, path + step)


def _parts(value):
    """A container's children as (path step, child), or None for a leaf."""
    if isinstance(value, enum.Enum):
        return None
    if isinstance(value, Ragged):
        return _attributes(value, "values", "offsets")
    if isinstance(value, slice | range):
        return _attributes(value, "start", "stop", "step")
    if dataclasses.is_dataclass(value):
        return _attributes(value, *(field.name for field in dataclasses.fields(value)))
    if isinstance(value, BaseException):
        members = [name for name in _EXCEPTION_MEMBERS if hasattr(value, name)]
        return _attributes(value, "args", "__dict__", *members)
    if isinstance(value, np.random.Generator):
        return [(".state", value.bit_generator.state)]
    if isinstance(value, np.random.RandomState):
        return [(".state", value.get_state(legacy=False))]
    if isinstance(value, random.Random):
        return [(".state", value.getstate())]
    if isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return [(".__dict__", vars(value))]
    if isinstance(value, dict):
        parts = [(".keys()", list(value)), *((f"[{k!r}]", v) for k, v in value.items())]
        if isinstance(value, collections.defaultdict):
            parts += _attributes(value, "default_factory")
        return parts
    if isinstance(value, set | frozenset):
        return [("{}", item) for item in sorted(value, key=_order)]
    if isinstance(value, list | tuple | collections.deque):
        parts = [(f"[{index}]", item) for index, item in enumerate(value)]
        if isinstance(value, collections.deque):
            parts += _attributes(value, "maxlen")
        return parts
    return None


def _attributes(value, *names):
    return [(f".{name}", getattr(value, name)) for name in names]


def _order(value):
    """A sort key that does not depend on the order of the sets inside `value`."""
    if isinstance(value, frozenset):
        return f"frozenset{sorted(map(_order, value))}"
    if isinstance(value, tuple):
        return f"tuple{list(map(_order, value))}"
    return f"{type(value).__name__} {_identity(value)!r}"


def _identity(leaf):
    """What must match, where `==` is too kind (0.0 and -0.0, time zones) or too harsh (NaN)."""
    if isinstance(leaf, float):
        return struct.pack("d", leaf)
    if isinstance(leaf, array.array):
        return leaf.typecode, leaf.tobytes()
    if isinstance(leaf, memoryview):
        return leaf.format, leaf.shape, leaf.tobytes()
    if isinstance(leaf, complex):
        return struct.pack("dd", leaf.real, leaf.imag)
    if isinstance(leaf, decimal.Decimal | datetime.datetime | datetime.time | np.ma.MaskedArray):
        return repr(leaf)
    return leaf


def _assert_same_array(actual, expected, path):
    assert actual.dtype == expected.dtype, f"{path}: dtype {actual.dtype} != {expected.dtype}"
    assert actual.shape == expected.shape, f"{path}: shape {actual.shape} != {expected.shape}"
    if isinstance(expected, np.ma.MaskedArray):
        assert_same(actual.data, expected.data, f"{path}.data")
        assert_same(np.ma.getmaskarray(actual), np.ma.getmaskarray(expected), f"{path}.mask")
        assert_same(actual.fill_value, expected.fill_value, f"{path}.fill_value")
    elif expected.dtype.names:
        for name in expected.dtype.names:
            assert_same(actual[name], expected[name], f"{path}[{name!r}]")
    elif expected.dtype.hasobject:
        assert_same(actual.ravel().tolist(), expected.ravel().tolist(), f"{path}.flat")
    elif expected.dtype.char in "gG":
        # A long double has padding, which holds no value.
        np.testing.assert_array_equal(actual, expected, err_msg=path)
    else:
        assert actual.tobytes() == expected.tobytes(), f"{path}: {actual!r} != {expected!r}"
