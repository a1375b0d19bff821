"""The interface that the codec needs from an array library, such as torch or CuPy.

A module that the type table names as `arrays` subclasses `Library`, and defines one instance of it
as `LIBRARY`. `lookup.py` finds that instance.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from numpy.typing import NDArray

from treepack._arrays.cuda import NamedStream
from treepack._native import Exchange
from treepack._types import table

# In place of a device number, for an array in the host's memory.
HOST = -1
# While this is true, a tree is packed the way multiprocessing would pickle it: multiprocessing's
# reducers apply, and a tensor in shared memory stays shared.
BETWEEN_PROCESSES: ContextVar[bool] = ContextVar("treepack_between_processes", default=False)


class Style(NamedTuple):
    """An array's properties other than its address and shape.

    The encoder is faster if consecutive arrays give the very same `Style` object.
    """

    # The library's code in the type table.
    code: int
    # A NumPy dtype, or the format's name for a dtype that NumPy lacks.
    dtype: Any
    device: int = HOST
    # Flags that are stored with the array and passed to `wrap`, such as torch's `requires_grad`.
    # A library may use the values 2 and 4 as it likes.
    marks: int = 0
    # Whether the owner can free or replace the memory while the owner itself lives on. If so, the
    # encoder calls `still_owns` just before it reads the memory.
    is_movable: bool = False


# Where an array's items are: the object that keeps the memory alive (its *owner*), the address of
# the first item, the shape, the strides in bytes (None for C order), and the style.
Description = tuple[object, int, tuple[int, ...], tuple[int, ...] | None, Style]


# One device array that an upload needs: its shape, its strides in items (None for C order), its
# dtype and its marks. Then, if it is to be split into rows, their lengths. Then its offset if all
# the parts share one allocation, and its size in bytes.
Part = tuple[tuple[int, ...], tuple[int, ...] | None, Any, int, list[int] | None, int, int]


class Library:
    """An array library. To pack and unpack host arrays, `describe` and `wrap` are enough."""

    # `wrap(arrays, dtype, marks)` converts a list of NumPy arrays to the library's own arrays.
    # `dtype` is the format's name for their dtype if it has one, and otherwise a NumPy dtype. Where
    # NumPy lacks the dtype, `arrays` hold unsigned ints of the same size. If `wrap` is None, the
    # library's arrays come back on the host as NumPy arrays.
    wrap: Callable[[list[Any], Any, int], Iterable[Any]] | None = None
    # Whether `wrap` needs writable arrays, which are copies if the frame is read-only.
    needs_writable = True
    # The library's DLPack C exchange table, if it has one: see `exchange.py`. It replaces
    # `describe` for ordinary arrays, and `wrap` for arrays that have no marks.
    exchange: Exchange | None = None
    # Whether a `Ragged` can hold the library's arrays.
    supports_ragged = False
    # What the library raises when a device is full.
    memory_error: type[Exception] = MemoryError

    def __init__(self, package: str) -> None:
        """`package` is that of the library's entry in the type table."""
        [arrays] = (row.arrays for row in table.TABLE if row.arrays and row.package == package)
        self.name, self.code = package, arrays.code
        # The library whose streams and device memory serve this one's arrays.
        self.on_gpu = self

    def describe(self, arrays: list[Any]) -> Iterable[Description]:
        """Say where the items of each array are, without reading or copying them."""
        raise NotImplementedError

    def still_owns(self, owners: list[Any], starts: list[int], ends: list[int]) -> bool:
        """Whether each owner still owns its range of addresses. Only asked if `is_movable`."""
        raise NotImplementedError

    # For the option `arrays=`.

    def supports_dtype(self, dtype: Any) -> bool:
        """Whether `wrap` can make arrays of exactly this dtype."""
        return False

    def from_numpy(self, array: NDArray[Any]) -> Any:
        """Convert any NumPy array to one of the library's arrays, with a copy only if needed."""
        raise NotImplementedError

    def check_has_devices(self) -> None:
        """Raise if `unpack` cannot put the library's arrays on a GPU."""
        raise ValueError(f"arrays={self.name!r} gives host arrays, so device must be 'cpu'")

    # For `Ragged`.

    def concatenate(self, arrays: list[Any]) -> Any:
        raise NotImplementedError

    def pad(self, values: Any, present: NDArray[Any], fill: Any) -> tuple[Any, Any]:
        """Make an array that has `values` where the mask `present` is true, and `fill` elsewhere.

        Also returns the mask, as one of the library's arrays on the same device.
        """
        raise NotImplementedError

    def move(self, array: Any, device: Any, non_blocking: bool) -> Any:
        raise NotImplementedError

    def pin(self, array: Any) -> Any:
        """The array in pinned host memory, if the library can put it there."""
        return array

    def to_numpy(self, array: Any) -> NDArray[Any] | None:
        """The array as a NumPy array, or None if it is on a device."""
        return None

    def can_upload(self, dtype: Any) -> bool:
        """Whether `unpack` can put host arrays of this dtype on a device, as those of `on_gpu`."""
        return False

    # For a library whose entry has `uses_cuda`. The next two raise `CudaUsageError` without a GPU.

    def count_devices(self) -> int:
        raise NotImplementedError

    def current_device(self) -> int:
        raise NotImplementedError

    def may_use_cuda(self) -> bool:
        """Whether this process may have made device arrays with the library."""
        raise NotImplementedError

    def name_stream(self, stream: Any) -> NamedStream | None:
        """Identify `stream` if it is the library's. Not asked if it has a `cuda_stream`."""
        raise NotImplementedError

    def current_stream(self, device: int) -> NamedStream:
        raise NotImplementedError

    def stream_handle(self, device: int) -> int:
        """The handle of `current_stream`. Every copy asks for it, so it should be quick."""
        raise NotImplementedError

    def set_stream(self, device: int, stream: NamedStream) -> None:
        """Change the current stream of `device`, and not the current device."""
        raise NotImplementedError

    @contextmanager
    def using_stream(self, device: int, stream: NamedStream | None) -> Iterator[None]:
        """Make `stream` the current one for a block. None changes nothing."""
        if stream is None:
            yield
            return
        before = self.current_stream(device)
        try:
            self.set_stream(device, stream)
            yield
        finally:
            self.set_stream(device, before)

    def allocate(self, size: int, device: int) -> tuple[object, int]:
        """Memory for work on the current stream: the object that owns it, and its address."""
        raise NotImplementedError

    def can_lend_to(self, stream: NamedStream) -> bool:
        """Whether `stream` can be a borrower in `empty_arrays`. It must outlive the arrays."""
        raise NotImplementedError

    def empty_arrays(
        self, parts: list[Part], device: int, separate: bool, borrower: NamedStream | None
    ) -> tuple[list[Any], list[int], bool]:
        """Allocate on the current stream an array, or a list of rows, for each part.

        Also returns their addresses, and whether they share one allocation, which they must not if
        `separate`. Once freed, the memory is not reused before `borrower` is done with it.
        """
        raise NotImplementedError

    def copy_bytes(
        self, host: int, address: int, size: int, device: int, *, to_device: bool
    ) -> None:
        """Copy on the current stream, and wait. This is for when the driver cannot be used."""
        raise NotImplementedError
