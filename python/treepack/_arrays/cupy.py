"""CuPy's arrays. On the host they come back as NumPy's, so CuPy is imported only for a device."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from numpy.typing import NDArray

from treepack._arrays.cuda import Lane, load_cupy
from treepack._arrays.fill import as_item
from treepack._arrays.library import Column, Description, Library, Style


class CuPy(Library):
    has_rows = True

    def describe(self, arrays: list[Any]) -> Iterable[Description]:
        dtype = device = None
        for array in arrays:
            memory = array.data
            if array.dtype is not dtype or memory.device_id != device:
                dtype, device = array.dtype, memory.device_id
                style = Style(self.code, dtype, device)
            # `flags` makes an object each time, which takes as long as all the rest.
            strides = None if array._c_contiguous else array.strides
            yield array, memory.ptr, array.shape, strides, style

    def concatenate(self, arrays: list[Any]) -> Any:
        return load_cupy().concatenate(arrays)

    def scatter(self, values: Any, present: NDArray[Any], fill: Any) -> tuple[Any, Any]:
        cupy, item = load_cupy(), as_item(fill, values.dtype)
        with values.device:
            mask = cupy.asarray(present)
            padded = cupy.full((*present.shape, *values.shape[1:]), item[()], values.dtype)
            padded[mask] = values
        return padded, mask

    def move(self, array: Any, device: Any, non_blocking: bool) -> Any:
        if str(device) == "cpu":
            return array.get()
        kind, colon, ordinal = str(device).partition(":")
        if kind != "cuda" or (colon and not ordinal.isdecimal()):
            raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", not {str(device)!r}')
        try:
            import cupy
        except ImportError as error:
            raise ImportError(
                "moving NumPy values to a GPU needs CuPy: install treepack's cuda12 or cuda13 extra"
            ) from error
        with cupy.cuda.Device(int(ordinal) if colon else None):
            return cupy.asarray(array)

    def place(self, dtype: Any) -> tuple[Library, Hashable] | None:
        return self, None

    def devices(self) -> tuple[int, Callable[[], int]]:
        runtime = load_cupy().cuda.runtime
        return runtime.getDeviceCount(), runtime.getDevice

    def allocate(self, size: int, device: int, stream: Any, lane: Lane | None) -> tuple[Any, int]:
        assert lane is not None
        with lane.current():
            memory = lane.cuda.alloc(size)
        return memory, memory.ptr

    def views(self, memory: Any, position: int, column: Column) -> list[Any]:
        ndarray, base = load_cupy().ndarray, memory + position
        dtype, is_c_order = column.dtype, list(column.axes) == sorted(column.axes)
        return [
            ndarray(
                shape,
                dtype,
                base + start,
                None if is_c_order else column.strides(shape, dtype.itemsize),
            )
            for start, shape in zip(column.starts, column.shapes, strict=True)
        ]


LIBRARY = CuPy()
