"""`Array`, and the rules that an annotation of an array compiles to."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from treepack._arrays import lookup
from treepack._native import NUMPY_SCALAR, PLAIN_DTYPES

Axis = int | str | None
_NUMPY, _CUPY = 0, 1
# On the host, a CuPy array is unpacked as one of NumPy. On a GPU it is the other way round.
NUMPY_LIBRARIES = [_NUMPY, _CUPY]
# NumPy's character codes of the numbers whose dtype a frame stores as one byte.
_NUMBER_CODES = "bhiqBHIQefdFD"
_ALIASES = {"int64": "longlong", "uint64": "ulonglong"}
_FAMILIES = (
    *(np.number, np.integer, np.signedinteger, np.unsignedinteger),
    *(np.inexact, np.floating, np.complexfloating),
)


@dataclass(frozen=True, init=False, repr=False)
class Array:
    """The dtype and shape of an array, a tensor or a `Ragged`, in `Annotated`, for `type=`.

    `dtype` is anything that names a dtype, or a family such as `np.floating`. Each axis of `shape`
    is a size, `None` for any size, or a name that must stand for one size within its record.
    """

    dtype: Any
    shape: tuple[Axis, ...] | None

    def __init__(self, dtype: Any = None, shape: Iterable[Axis] | None = None) -> None:
        if isinstance(shape, int | str):
            raise TypeError(f"shape is a tuple of axes: write ({shape!r},)")
        object.__setattr__(self, "dtype", None if dtype is None else _parse_dtype(dtype))
        object.__setattr__(self, "shape", None if shape is None else tuple(map(_parse_axis, shape)))

    def __repr__(self) -> str:
        dtype = getattr(self.dtype, "__name__", self.dtype)
        dtype = None if dtype is None else str(dtype)
        return f"Array({dtype!r})" if self.shape is None else f"Array({dtype!r}, {self.shape})"


def _parse_dtype(dtype: Any) -> Any:
    """The name of a plain dtype, a class that stands for a family, or else a NumPy dtype."""
    if isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ())):
        return str(dtype).removeprefix("torch.")
    # NumPy does not know a name such as "bfloat16" until `ml_dtypes` is imported.
    if isinstance(dtype, str) and dtype in PLAIN_DTYPES:
        return dtype
    if dtype is np.generic or any(dtype is family for family in _FAMILIES):
        return dtype
    parsed = np.dtype(dtype)
    if parsed.hasobject or parsed.kind == "T":
        raise TypeError(f"arrays of dtype {parsed} cannot be expected: use a list")
    if parsed.isnative and parsed.char not in "gG" and parsed.name in PLAIN_DTYPES:
        return parsed.name
    # A string with no length, or a time with no unit, stands for all of them.
    return parsed.type if parsed.itemsize == 0 or parsed.str[1:] in ("M8", "m8") else parsed


def _parse_axis(axis: Any) -> Axis:
    if axis is None or isinstance(axis, str):
        return axis
    refusal = f"an axis is a size, a name, or None for any size, not {axis!r}"
    if not hasattr(axis, "__index__"):
        raise TypeError(refusal)
    if not 0 <= (size := operator.index(axis)) <= sys.maxsize:
        raise ValueError(refusal)
    return size


@dataclass(eq=False)
class ArrayRule:
    """The arrays that a node takes. None stands for any."""

    cls: type | None
    libraries: list[int]
    dtypes: list[str] | None = None
    # For a dtype that is not plain: whether a NumPy dtype fits.
    other_dtype: Callable[[Any], bool] | None = None
    shape: tuple[Axis, ...] | None = None

    def has_dtype_of(self, array: Any) -> bool:
        if self.other_dtype:
            return isinstance(array.dtype, np.dtype) and self.other_dtype(array.dtype)
        return self.dtypes is None or str(array.dtype).removeprefix("torch.") in self.dtypes

    @property
    def sizes(self) -> list[int | None] | None:
        shape = self.shape
        return None if shape is None else [axis if type(axis) is int else None for axis in shape]


def rule_for(cls: type | None, libraries: list[int], array: Array) -> ArrayRule:
    rule, dtype = ArrayRule(cls, libraries, shape=array.shape), array.dtype
    if isinstance(dtype, str):
        rule.dtypes = [dtype, _ALIASES.get(dtype, dtype)]
    elif any(dtype is family for family in _FAMILIES):
        names = [np.dtype(code).name for code in _NUMBER_CODES if np.issubdtype(code, dtype)]
        rule.dtypes = names + [_ALIASES[name] for name in names if name in _ALIASES]
        rule.dtypes += ["bfloat16"] if "float32" in names else []
    elif isinstance(dtype, type) and dtype is not np.generic:
        rule.dtypes, rule.other_dtype = [], lambda found: found.type is dtype
    elif isinstance(dtype, np.dtype):
        rule.dtypes, rule.other_dtype = [], dtype.__eq__
    return rule


def narrowed(array: Array, scalar: Any, axes: tuple[Any, ...]) -> Array:
    """`array`, with the scalar class and the axes that the arguments of `np.ndarray` give."""
    dtype, shape = array.dtype, array.shape
    if scalar not in (Any, np.generic):
        if not (isinstance(scalar, type) and issubclass(scalar, np.generic)):
            raise TypeError(f"{scalar} is no class of NumPy's scalars")
        if dtype is not None and not np.issubdtype(dtype, scalar):
            raise TypeError(f"{array} contradicts {scalar.__name__}")
        dtype = scalar if dtype is None else dtype
    if axes and axes[-1] is not ...:
        if shape is not None and len(shape) != len(axes):
            raise TypeError(f"{array} contradicts a shape of {len(axes)} axes")
        sizes = [get_args(axis)[0] if len(get_args(axis)) == 1 else None for axis in axes]
        own = shape or sizes
        shape = tuple(it if size is None else size for it, size in zip(own, sizes, strict=True))
    return Array(dtype, shape)


def rules_of_class(cls: type, arrays: Iterable[Array]) -> list[ArrayRule]:
    """There are none unless `cls` is a class of arrays, or of NumPy's scalars."""
    if issubclass(cls, np.generic) and not issubclass(cls, np.flexible | np.object_):
        return [rule_for(cls, [NUMPY_SCALAR], Array(cls))]
    if (code := lookup.imported_classes().get(cls)) is None:
        return []
    libraries = NUMPY_LIBRARIES if code in NUMPY_LIBRARIES else [code]
    return [rule_for(cls, libraries, array) for array in arrays]
