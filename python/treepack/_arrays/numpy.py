"""The `Library` of NumPy, for `Ragged` and CUDA. The native module packs its arrays itself."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treepack._arrays.fill import as_item
from treepack._arrays.library import Description, Library, Style
from treepack._libraries.cupy import arrays as cupy

# The dtypes that CuPy can compute with, other than bfloat16.
_CUPY_TYPECODES = "?bhilqBHILQefdFD"


class NumPy(Library):
    supports_ragged = True

    def describe(self, arrays: list[Any]) -> Iterable[Description]:
        return ((a, a.ctypes.data, a.shape, a.strides, Style(self.code, a.dtype)) for a in arrays)

    def concatenate(self, arrays: list[Any]) -> Any:
        if isinstance(arrays[0], np.ma.MaskedArray):
            # Only newer versions of NumPy annotate it.
            return np.ma.concatenate(arrays)  # type: ignore[no-untyped-call, unused-ignore]
        # Without `dtype`, NumPy would change byte order and drop structure padding.
        return np.concatenate(arrays, dtype=arrays[0].dtype)

    def pad(self, values: Any, present: NDArray[Any], fill: Any) -> tuple[Any, Any]:
        module: Any = np.ma if isinstance(values, np.ma.MaskedArray) else np
        padded = module.empty((*present.shape, *values.shape[1:]), values.dtype)
        is_masked = fill is np.ma.masked and module is np.ma
        padded[...] = fill if is_masked else as_item(fill, values.dtype)
        padded[present] = values
        if module is np.ma:
            # Reading the public `fill_value` would store a default in the caller's array.
            vars(padded)["_fill_value"] = vars(values)["_fill_value"]
        return padded, present

    def move(self, array: Any, device: Any, non_blocking: bool) -> Any:
        if str(device) == "cpu":
            return array
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError("CuPy has no masked arrays: fill the masked values first")
        return cupy.LIBRARY.move(array, device, non_blocking)

    def to_numpy(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def can_upload(self, dtype: Any) -> bool:
        # CuPy can hold other dtypes but not compute with them, so those arrays stay on the host.
        if dtype.char in _CUPY_TYPECODES:
            return bool(dtype.isnative)
        return bool(dtype.name == "bfloat16" and np.lib.NumpyVersion(np.__version__) >= "2.1.2")


LIBRARY = NumPy("numpy")
LIBRARY.on_gpu = cupy.LIBRARY
