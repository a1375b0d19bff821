"""JAX's arrays. They are read through DLPack, and come back on the host."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from numpy.typing import NDArray

from treepack._arrays import dlpack, numpy
from treepack._arrays.library import Description, Library
from treepack._libraries.cupy import arrays as cupy
from treepack.errors import UnpackError

# The mark of a weakly typed array, which adopts the other operand's dtype as a Python number does.
_WEAK_TYPE = 2


class Jax(Library):
    supports_ragged, needs_writable = True, False

    def describe(self, arrays: list[Any]) -> Iterable[Description]:
        for array in arrays:
            owner, address, shape, strides, style = dlpack.describe_any(array)
            marks = _WEAK_TYPE if array.weak_type else 0
            yield owner, address, shape, strides, style._replace(code=self.code, marks=marks)

    def supports_dtype(self, dtype: Any) -> bool:
        if type(dtype) is not str or not hasattr(jnp, _jax_name(dtype)):
            return False
        # Unless `jax_enable_x64` is set, JAX would silently narrow the 64-bit types.
        jax_dtype = np.dtype(getattr(jnp, _jax_name(dtype)))
        return bool(jax.dtypes.canonicalize_dtype(jax_dtype) == jax_dtype)

    def wrap(self, arrays: list[Any], dtype: Any, marks: int) -> Iterable[Any]:
        if not self.supports_dtype(dtype):
            raise UnpackError(
                f"JAX has no arrays of dtype {dtype} here: set jax_enable_x64 if it has 64 bits, "
                'or unpack with arrays="numpy"'
            )
        jax_dtype = np.dtype(getattr(jnp, _jax_name(dtype)))
        # Naming the device in `device_put` would commit the arrays to the host. Left uncommitted,
        # they move to the device of whatever computation uses them.
        with jax.default_device(host := _host_device()):
            converted = jax.device_put([array.view(jax_dtype) for array in arrays], may_alias=True)
            if host is None:
                # The copies are only queued, and the frame may change once `unpack` returns.
                jax.block_until_ready(converted)
            return list(map(_weakly_typed, converted) if marks & _WEAK_TYPE else converted)

    def concatenate(self, arrays: list[Any]) -> Any:
        return jnp.concatenate(arrays)

    def pad(self, values: Any, present: NDArray[Any], fill: Any) -> tuple[Any, Any]:
        # Pad with NumPy, because JAX would compile the operation again for each new shape.
        padded, _ = numpy.LIBRARY.pad(np.asarray(values), present, fill)
        return tuple(jax.device_put((padded, present), values.device if values.committed else None))

    def move(self, array: Any, device: Any, non_blocking: bool) -> Any:
        if isinstance(device, str):
            platform, _, index = device.partition(":")
            device = jax.devices(platform)[int(index or 0)]
        return jax.device_put(array, device)

    def to_numpy(self, array: Any) -> NDArray[Any] | None:
        return (
            np.asarray(array)
            if all(device.platform == "cpu" for device in array.devices())
            else None
        )


def _host_device() -> Any:
    """None if JAX was started without its CPU backend, as under `JAX_PLATFORMS=cuda`."""
    try:
        return jax.devices("cpu")[0]
    except RuntimeError:
        return None


def _weakly_typed(array: Any) -> Any:
    # JAX has no public call that makes an existing array weakly typed.
    from jax._src.lax.lax import _convert_element_type

    return _convert_element_type(array, array.dtype, weak_type=True)


def _jax_name(dtype: str) -> str:
    """The name of a dtype in JAX, which has no `longlong` or `ulonglong`."""
    return dtype.replace("longlong", "int64")


LIBRARY = Jax("jax")
LIBRARY.on_gpu = cupy.LIBRARY
