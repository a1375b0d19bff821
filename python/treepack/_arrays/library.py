"""What the codec asks of an array library, and which libraries there are."""

from __future__ import annotations

import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from numpy.typing import NDArray

from treepack._arrays.cuda import NamedStream
from treepack._native import NUMPY_SCALAR
from treepack.errors import UnpackError

# By the code in a frame: the library's file in this folder, then the classes of its arrays.
_LIBRARIES = {
    0: ("numpy", "numpy.ndarray"),
    1: ("cupy", "cupy.ndarray"),
    2: ("torch", "torch.Tensor", "torch.nn.Parameter"),
    4: ("jax", "jax.Array", "jax._src.array.ArrayImpl"),
}
# What `arrays=` takes.
_WANTED = "numpy", "torch", "jax"
# In place of a device number, for an array in the host's memory.
HOST = -1
# While it is true, a tree is packed as multiprocessing would pickle it: with its reducers, and with
# the tensors that are in shared memory still shared.
BETWEEN_PROCESSES: ContextVar[bool] = ContextVar("treepack_between_processes", default=False)


class Style(NamedTuple):
    """What like arrays share. Neighbours that give the very same object are read faster."""

    code: int
    # A NumPy dtype, or the format's name for one.
    dtype: Any
    device: int = HOST
    # The bits 2 and 4 are the library's own, and come back in `wrap`.
    marks: int = 0
    # Whether its owner can lose the memory, and `holds` must be asked before that is read.
    is_movable: bool = False


# What keeps an array's memory valid, the address of its first item, its shape, its strides in bytes
# (or None, for C order), and its style.
Description = tuple[object, int, tuple[int, ...], tuple[int, ...] | None, Style]


class Column(NamedTuple):
    """A column on its way to a device: item `i` is at `data[starts[i]]`."""

    data: NDArray[Any]
    dtype: Any
    code: int
    marks: int
    source_device: int
    # Their order in memory, outermost first.
    axes: tuple[int, ...]
    starts: Sequence[int]
    # Of each item. If `trailing` is set, just their first dims: they are the rows of one array.
    dims: Sequence[Any]
    trailing: tuple[int, ...] | None

    def shapes(self) -> Iterable[tuple[int, ...]]:
        if self.trailing is None:
            return self.dims
        return zip(self.dims, *map(itertools.repeat, self.trailing), strict=False)

    def strides(self, shape: tuple[int, ...], step: int) -> tuple[int, ...]:
        """Of an item of that shape, whose innermost stride is `step`."""
        strides = [0] * len(shape)
        for axis in reversed(self.axes):
            strides[axis] = step
            step *= shape[axis] or 1
        return tuple(strides)


class Library:
    """A file defines one instance, `LIBRARY`. For the host, `describe` and `wrap` are enough."""

    # `wrap(arrays, dtype, marks)` gives the library's arrays for a column of writable NumPy ones.
    # `dtype` is the format's name for it, or else a NumPy dtype. One that NumPy lacks is in
    # `arrays` as unsigned ints. With None, arrays come back on the host as NumPy's.
    wrap: Callable[[list[Any], Any, int], Iterable[Any]] | None = None
    needs_writable = True
    has_rows = False
    # The file in `treepack.cuda` whose `Backend` moves its arrays.
    backend = "_cupy"

    def __init__(self) -> None:
        file = type(self).__module__.removesuffix(".arrays").rpartition(".")[2]
        self.name = file
        self.code = next(code for code, entry in _LIBRARIES.items() if entry[0] == file)
        if self.code == NUMPY_SCALAR or not 0 <= self.code < 256:
            raise ValueError(f"{file} needs a code from 5 to 255, not {self.code}")

    def describe(self, arrays: list[Any]) -> Iterable[Description]:
        """Where the bytes of each array are. Nothing is read or copied."""
        raise NotImplementedError

    def holds(self, owners: list[Any], starts: list[int], ends: list[int]) -> bool:
        """Whether the owner of each movable array still has its addresses."""
        raise NotImplementedError

    # For `arrays=`.
    def takes(self, dtype: Any) -> bool:
        """Whether `wrap` gives exactly this dtype."""
        return False

    def adopt(self, array: NDArray[Any]) -> Any:
        """One of its arrays, for any NumPy array."""
        raise NotImplementedError

    def check_has_devices(self) -> None:
        raise ValueError(f"arrays={self.name!r} gives host arrays, so device must be 'cpu'")

    # With `has_rows`, a `Ragged` can hold its arrays.
    def concatenate(self, arrays: list[Any]) -> Any:
        raise NotImplementedError

    def scatter(self, values: Any, present: NDArray[Any], fill: Any) -> tuple[Any, Any]:
        """`values` laid out where `present` is true, and `present` moved beside them."""
        raise NotImplementedError

    def move(self, array: Any, device: Any, non_blocking: bool) -> Any:
        raise NotImplementedError

    def pin(self, array: Any) -> Any:
        return array

    def to_numpy(self, array: Any) -> NDArray[Any] | None:
        """None if it is on a device."""
        return None

    # The rest is for CUDA, and is asked only of a library that `place` or a layout puts there.
    def place(self, dtype: Any) -> tuple[Library, Hashable] | None:
        """Whose arrays these become on a device, and a key for those that may share memory."""
        return None

    def current_stream(self, device: int) -> NamedStream:
        raise NotImplementedError

    def views(self, memory: Any, position: int, column: Column) -> list[Any]:
        """The arrays of a column that is at `position` in memory from this library's backend."""
        raise NotImplementedError


@functools.cache
def with_code(code: int) -> Library:
    if code not in _LIBRARIES:
        raise UnpackError(f"an array is of an unknown library ({code}): upgrade treepack")
    file, name, *_ = _LIBRARIES[code]
    try:
        return _in_file(file)
    except ImportError as error:
        needs = f"a {name} needs the {name.partition('.')[0]} package"
        raise UnpackError(f"{needs}; install it, or read the frame with view()") from error


def named(name: object) -> Library:
    if type(name) is not str or name not in _WANTED:
        raise ValueError(f"arrays must be None, 'numpy', 'torch' or 'jax', not {name!r}")
    return _in_file(name)


@functools.cache
def _in_file(name: str) -> Library:
    module = "_arrays.numpy" if name == "numpy" else f"_libraries.{name}.arrays"
    library: Library = importlib.import_module(f"treepack.{module}").LIBRARY
    return library


def class_name(code: int) -> str:
    return "numpy.generic" if code == NUMPY_SCALAR else _LIBRARIES.get(code, ("", "array"))[1]


def loaded_classes() -> dict[type, int]:
    """The code for each class of array whose library has been imported."""
    paths = [(n.rpartition("."), code) for code, (_, *names) in _LIBRARIES.items() for n in names]
    found = {getattr(sys.modules.get(path[0]), path[2], None): code for path, code in paths}
    return {cls: code for cls, code in found.items() if cls is not None}


@functools.lru_cache(maxsize=256)
def of_class(cls: type) -> Library | None:
    """The library of a class of array, or of a subclass of one."""
    codes = (code for known, code in loaded_classes().items() if issubclass(cls, known))
    return next(map(with_code, codes), None)
