"""The built-in custom types of docs/format.md, rebuilt from their states."""

import argparse
import array
import builtins
import collections
import datetime
import decimal
import fractions
import ipaddress
import pathlib
import random
import types
import uuid
import zoneinfo

import numpy as np

from treepack.ragged import Ragged

LIBRARIES = {"pandas", "pyarrow", "polars", "scipy", "PIL", "torch", "tensordict"}
LIBRARIES |= {"jax", "msgspec", "pydantic", "pydantic_core", "word vectors"}
ZONES = "dateutil.", "pydantic_core.TzInfo", "pytz."


class LibraryZone(datetime.tzinfo):
    """Stands for another library's zone."""

    def __init__(self, name, state):
        self.name, self.state = name, state


def rebuild(flavor, name, *parts):
    if flavor == 0 and name.startswith(ZONES):
        return LibraryZone(name, *parts)
    if flavor == 0 and name.startswith("builtins."):
        return _exception(getattr(builtins, name.removeprefix("builtins.")), *parts[0])
    if (flavor == 0 and name.startswith("pickle:")) or name.partition(".")[0] in LIBRARIES:
        # This reader runs no code, and imports no library for a type.
        return name, *parts
    return (VALUES, CONTAINERS)[flavor][name](*parts)


def _exception(cls, args, members, attributes):
    if issubclass(cls, BaseExceptionGroup):
        error = cls(members["message"], members["exceptions"])
    else:
        error = cls.__new__(cls)
        for name, value in members.items():
            setattr(error, name, value)
    error.args = args
    return _with_attributes(error, attributes)


def _generator(state, seed):
    if seed is not None:
        names = "entropy", "spawn_key", "pool_size", "n_children_spawned"
        seed = np.random.SeedSequence(**dict(zip(names, seed, strict=True)))
    bits = getattr(np.random, state["bit_generator"])(seed)
    bits.state = state
    return np.random.Generator(bits)


def _random_state(generator, gauss):
    bits = _generator(*generator).bit_generator
    result = np.random.RandomState(bits)
    result.set_state(bits.state | {"has_gauss": gauss is not None, "gauss": gauss or 0.0})
    return result


def _random(words, gauss):
    result = random.Random()
    result.setstate((3, tuple(words.tolist()), gauss))
    return result


def _typed_array(code, items):
    return array.array(code, items if type(items) is str else items.astype(code).tobytes())


def _shaped(items, dtype, shape, fortran):
    flat = np.empty(len(items), dtype)
    for i, item in enumerate(items):
        flat[i] = item
    return np.array(flat.reshape(shape), order="F" if fortran else "C")


def _strings(shape, fortran, options, items):
    return _shaped(items, np.dtypes.StringDType(**options), shape, fortran)


def _fields(shape, fortran, layout, arrays):
    fields = dict(zip(["names", "titles", "offsets", "itemsize", "aligned"], layout, strict=True))
    formats = [(array.dtype, array.shape[len(shape) :]) for array in arrays]
    result = np.zeros(shape, np.dtype({**fields, "formats": formats}), "F" if fortran else "C")
    for name, field in zip(fields["names"], arrays, strict=True):
        result[name] = field
    return result


def _masked(data, mask, fill_value, hard_mask):
    mask = np.ma.nomask if mask is None else mask
    array = np.ma.MaskedArray(data, mask, hard_mask=hard_mask)
    # Every public way to set it casts.
    array._fill_value = fill_value
    return array


def _with_attributes(container, attributes):
    vars(container).update(attributes or {})
    return container


VALUES = {
    "complex": lambda state: complex(*state),
    "range": lambda state: range(*state),
    "slice": lambda state: slice(*state),
    "date": datetime.date.fromordinal,
    "time": lambda state: datetime.time(*state[:4], fold=state[4], tzinfo=state[5]),
    "datetime": lambda state: datetime.datetime(*state[:7], fold=state[7], tzinfo=state[8]),
    "timedelta": lambda state: datetime.timedelta(*state),
    "timezone": lambda state: datetime.timezone(*state),
    "ZoneInfo": zoneinfo.ZoneInfo,
    "Decimal": decimal.Decimal,
    "UUID": lambda state: uuid.UUID(bytes=state[0], is_safe=uuid.SafeUUID(state[1])),
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
    "PosixPath": pathlib.PosixPath,
    "WindowsPath": pathlib.WindowsPath,
    "numpy.str_": np.str_,
    "numpy.bytes_": np.bytes_,
    "numpy.masked": lambda _: np.ma.masked,
    "numpy.MaskedArray": lambda state: _masked(*state),
    "numpy.strings": lambda state: _strings(*state),
    "numpy.fields": lambda state: _fields(*state),
    "numpy.void": lambda array: array[()],
    "fractions.Fraction": lambda state: fractions.Fraction(*state),
    "array.array": lambda state: _typed_array(*state),
    "numpy.dtype": lambda empty: (
        np.dtype((empty.dtype, empty.shape[1:])) if empty.ndim > 1 else empty.dtype
    ),
    "numpy.Generator": lambda state: _generator(*state),
    "numpy.RandomState": lambda state: _random_state(*state),
    "numpy.recarray": lambda plain: plain.view(np.recarray),
    "random.Random": lambda state: _random(*state),
    "memoryview": memoryview,
    **{
        f"ipaddress.IPv{version}{form}": getattr(ipaddress, f"IPv{version}{form}")
        for version in (4, 6)
        for form in ("Address", "Interface", "Network")
    },
    "shared": lambda state: state,
}
CONTAINERS = {
    "OrderedDict": lambda content, extra: _with_attributes(collections.OrderedDict(content), extra),
    "Counter": lambda content, extra: _with_attributes(collections.Counter(content), extra),
    "defaultdict": lambda content, factory: collections.defaultdict(
        None if factory is None else getattr(builtins, factory), content
    ),
    "deque": collections.deque,
    "SimpleNamespace": lambda content, _: _with_attributes(types.SimpleNamespace(), content),
    "numpy.objects": lambda content, extra: _shaped(content, object, *extra),
    "Ragged": Ragged,
    "shared": lambda content, _: content,
    "argparse.Namespace": lambda content, _: _with_attributes(argparse.Namespace(), content),
}
