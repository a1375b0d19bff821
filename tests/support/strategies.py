"""Hypothesis strategies for what the codec promises to carry.

`plain_trees` holds only what the format stores directly; `trees` adds every built-in custom type
and the registered classes below. Decorate a property with `@quick` to make it seeded and fast.
"""

import collections
import dataclasses
import datetime
import enum
import math
import pathlib
import struct
import types
import zoneinfo
from typing import Any, NamedTuple

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from treepack import register
from treepack.ragged import Ragged

quick = settings(
    max_examples=150,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@register
@dataclasses.dataclass(frozen=True)
class Box:
    content: Any
    label: Any = None


@register
class Pair(NamedTuple):
    left: Any
    right: Any


@register
class Color(enum.Enum):
    RED = 1
    GREEN = "green"


@register
class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


_width_edges = [
    sign * 2**bits + step
    for bits in (7, 8, 15, 16, 31, 32, 63, 64)
    for sign in (1, -1)
    for step in (-1, 0)
]
integers = st.integers(-3, 300) | st.sampled_from(_width_edges) | st.integers()
# From raw bits as well, for NaN payloads.
floats = st.floats() | st.binary(min_size=8, max_size=8).map(lambda b: struct.unpack("d", b)[0])
words = st.sampled_from(["", "a", "the", "é", "名", "🙂", "\0", "\ud800"])
strings = words | st.text(st.characters(exclude_categories=()), max_size=12)

_hashable_scalar_kinds = [
    st.none(),
    st.booleans(),
    integers,
    floats,
    strings,
    st.binary(max_size=8),
]
_plain_scalar_kinds = [*_hashable_scalar_kinds, st.binary(max_size=8).map(bytearray)]
plain_scalars = st.one_of(_plain_scalar_kinds)

_offsets = st.integers(-86399, 86399).map(lambda seconds: datetime.timedelta(seconds=seconds))
_zones = (
    st.none()
    | st.builds(datetime.timezone, _offsets)
    | st.builds(datetime.timezone, _offsets, words)
    | st.sampled_from(["UTC", "Europe/Paris", "Etc/GMT+5"]).map(zoneinfo.ZoneInfo)
)
_path_texts = st.text("ab./", max_size=8)
_standard_kinds = [
    st.builds(complex, floats, floats),
    st.builds(range, integers, integers, integers.filter(bool)),
    st.builds(slice, plain_scalars, plain_scalars, plain_scalars),
    st.dates(),
    st.times(timezones=_zones),
    st.datetimes(timezones=_zones),
    st.timedeltas(),
    st.decimals(),
    st.uuids(),
    _path_texts.map(pathlib.Path),
    # `pack` refuses a path that reads differently as text, such as "//a/".
    _path_texts.map(pathlib.PureWindowsPath).filter(
        lambda path: pathlib.PureWindowsPath(str(path)).parts == path.parts
    ),
    strings.map(np.str_),
    st.binary(max_size=8).map(np.bytes_),
    st.sampled_from(Color),
    st.integers(0, 9).map(Access),
]
standard_values = st.one_of(_standard_kinds)

_simple_dtypes = st.builds(
    lambda code, order: np.dtype(code).newbyteorder(order),
    st.sampled_from([*"?bhilqBHILQefdFD", "M8[ns]", "M8[3D]", "m8[us]", "S1", "S5", "U3", "V3"]),
    st.sampled_from("===>"),
)


def _structured(fields):
    members = st.lists(st.tuples(fields, st.sampled_from([(), (), (2,)])), min_size=1, max_size=3)
    return st.builds(
        lambda members, align: np.dtype(
            [(f"f{index}", *member) for index, member in enumerate(members)], align=align
        ),
        members,
        st.booleans(),
    )


dtypes = _simple_dtypes | st.recursive(_simple_dtypes, _structured, max_leaves=4)
shapes = st.lists(st.integers(0, 4), max_size=3).map(tuple)
_seeds = st.integers(0, 2**16)


def random_array(dtype, shape, seed=0):
    """An array of any plain dtype whose bytes, padding included, are random but valid."""
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    raw = bytearray(random.bytes(math.prod(shape) * dtype.itemsize))
    array = np.ndarray(shape, dtype, raw)
    _make_valid(array, random)
    return array


def _make_valid(array, random):
    if array.dtype.names:
        for name in array.dtype.names:
            _make_valid(array[name], random)
    elif array.dtype.kind == "b":
        array[...] = random.integers(0, 2, array.shape)
    elif array.dtype.kind == "U":
        array[...] = random.choice(["", "a", "名x", "🙂\0z"], array.shape)
    elif array.dtype.char in "gG":
        array[...] = random.normal(size=array.shape).astype(array.dtype) / 3


_LAYOUTS = [
    lambda array: array,
    lambda array: array,
    lambda array: array.T,
    lambda array: array[::2] if array.ndim else array,
    lambda array: array[..., ::-1] if array.ndim else array,
    lambda array: np.broadcast_to(array, (2, *array.shape)),
]


@st.composite
def arrays(draw, dtypes=dtypes, shapes=shapes):
    """Arrays without objects, in C, Fortran, strided, reversed and broadcast layouts."""
    array = random_array(draw(dtypes), draw(shapes), draw(_seeds))
    return draw(st.sampled_from(_LAYOUTS))(array)


numpy_scalars = st.builds(
    lambda code, seed: random_array(code, (), seed)[()],
    st.sampled_from([*"?bhilBHILefdFD", "M8[s]", "m8[D]", "V2"]),
    _seeds,
)


@st.composite
def like_arrays(draw):
    """A list of arrays that differ only in length."""
    dtype, trailing, seed = draw(dtypes), draw(shapes)[:2], draw(_seeds)
    lengths = draw(st.lists(st.integers(0, 5), min_size=1, max_size=6))
    return [random_array(dtype, (n, *trailing), seed + i) for i, n in enumerate(lengths)]


@st.composite
def masked_arrays(draw):
    data = draw(arrays(st.sampled_from(["i1", "f4", ">i4", "U2", "i2,f8"])))
    mask = random_array(np.ma.make_mask_descr(data.dtype), data.shape, draw(_seeds))
    mask = mask if draw(st.booleans()) else np.ma.nomask
    return np.ma.MaskedArray(data, mask, hard_mask=draw(st.booleans()))


keys = st.recursive(
    st.one_of(words, *_hashable_scalar_kinds),
    lambda inner: st.lists(inner, max_size=3).map(tuple) | st.frozensets(inner, max_size=3),
    max_leaves=3,
)


@st.composite
def columns(draw, kinds, odd):
    """A list of one kind of item, long enough for any column form, with perhaps a stranger."""
    items = draw(st.lists(draw(st.sampled_from(kinds)), min_size=1, max_size=5))
    items *= draw(st.sampled_from([1, 1, 3, 70]))
    if draw(st.booleans()):
        items.insert(draw(st.sampled_from([0, len(items) // 2, len(items)])), draw(odd))
    return items


@st.composite
def _records(draw, values):
    names = draw(st.lists(keys, max_size=3, unique=True))
    return [{name: draw(values) for name in names} for _ in range(draw(st.integers(1, 3)))]


def _plain_containers(children):
    items = st.lists(children, max_size=4)
    return st.one_of(
        items,
        items.map(tuple),
        st.dictionaries(keys, children, max_size=4),
        _records(children),
        st.lists(st.tuples(children, children), max_size=3),
        children.map(lambda child: [child, {"again": child}]),
    )


def object_array(items):
    return np.fromiter(items, object, len(items))


def _containers(children):
    items, mappings = st.lists(children, max_size=3), st.dictionaries(keys, children, max_size=3)
    return _plain_containers(children) | st.one_of(
        mappings.map(collections.OrderedDict),
        mappings.map(collections.Counter),
        mappings.map(lambda mapping: collections.defaultdict(list, mapping)),
        st.builds(collections.deque, items, st.sampled_from([None, 3])),
        children.map(lambda child: types.SimpleNamespace(value=child)),
        items.map(object_array),
        st.builds(Box, children, plain_scalars),
        st.builds(Pair, children, children),
    )


_plain_kinds = [*_plain_scalar_kinds, numpy_scalars, arrays()]
_plain_leaves = st.one_of(
    plain_scalars,
    arrays(),
    like_arrays(),
    st.sets(keys, max_size=3),
    columns(_plain_kinds, plain_scalars),
)
_leaves = _plain_leaves | st.one_of(
    standard_values,
    masked_arrays(),
    like_arrays().map(Ragged.from_arrays),
    columns(_standard_kinds, plain_scalars),
)

plain_trees = st.recursive(_plain_leaves, _plain_containers, max_leaves=8)
trees = st.recursive(_leaves, _containers, max_leaves=8)
