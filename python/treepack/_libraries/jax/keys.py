"""JAX's random keys. Its arrays are in `treepack._arrays`."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from treepack._types.kind import Kind, damaged, parts, value_kind
from treepack.errors import PackError

_NAME = "jax.key"


def _encode(key: Any) -> Any:
    # A generator that is not registered is given as an object.
    if type(generator := jax.random.key_impl(key)) is not str:
        raise PackError("JAX has no name for this key's generator: pack jax.random.key_data(key)")
    return generator, np.asarray(jax.random.key_data(key))


def _decode(state: Any) -> Any:
    generator, words = parts(state, _NAME, str, np.ndarray)
    if words.dtype != np.uint32:
        raise damaged(_NAME)
    # This checks the generator's name, and the shape.
    return jax.random.wrap_key_data(jax.numpy.array(words), impl=generator)


_KIND = value_kind(_NAME, _encode, _decode, feature="library values", shared=True)
KINDS: dict[type, Kind] = {}
OTHER_KINDS = [_KIND]


def kind_of(cls: type) -> Kind | None:
    """JAX exports the class only as `jax.Array`."""
    return _KIND if cls.__name__ == "PRNGKeyArray" else None
