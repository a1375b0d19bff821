"""JAX's arrays, for `arrays="jax"`. They are packed through DLPack, as NumPy's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from numpy.typing import NDArray

from treepack._arrays import numpy
from treepack._arrays.library import Library


class Jax(Library):
    has_rows, needs_writable = True, False

    def takes(self, dtype: Any) -> bool:
        if type(dtype) is not str or not hasattr(jnp, _name(dtype)):
            return False
        # Unless `jax_enable_x64` is set, JAX would silently narrow the 64-bit types.
        own = np.dtype(getattr(jnp, _name(dtype)))
        return bool(jax.dtypes.canonicalize_dtype(own) == own)

    def wrap(self, arrays: list[Any], dtype: Any, marks: int) -> Iterable[Any]:
        own = np.dtype(getattr(jnp, _name(dtype)))
        # Not committed to the host, so that a computation takes them to its own device.
        with jax.default_device(jax.devices("cpu")[0]):
            return list(jax.device_put([array.view(own) for array in arrays], may_alias=True))

    def concatenate(self, arrays: list[Any]) -> Any:
        return jnp.concatenate(arrays)

    def scatter(self, values: Any, present: NDArray[Any], fill: Any) -> tuple[Any, Any]:
        # By NumPy: JAX would compile the operation again for each new shape.
        padded, _ = numpy.LIBRARY.scatter(np.asarray(values), present, fill)
        return tuple(jax.device_put((padded, present), values.device if values.committed else None))

    def move(self, array: Any, device: Any, non_blocking: bool) -> Any:
        if isinstance(device, str):
            platform, _, index = device.partition(":")
            device = jax.devices(platform)[int(index or 0)]
        return jax.device_put(array, device)

    def to_numpy(self, array: Any) -> NDArray[Any] | None:
        return np.asarray(array) if all(it.platform == "cpu" for it in array.devices()) else None


def _name(dtype: str) -> str:
    return dtype.replace("longlong", "int64")


LIBRARY = Jax()
