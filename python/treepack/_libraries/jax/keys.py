"""JAX's random keys, stored as the generator's name and the key's data."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from treepack._types.kind import Kind, checked_tuple, damaged, value_kind
from treepack.errors import PackError

_NAME = "jax.key"


def _encode(key: Any) -> Any:
    # `key_impl` returns a name only for a generator that is registered with JAX.
    if type(generator := jax.random.key_impl(key)) is not str:
        raise PackError("JAX has no name for this key's generator: pack jax.random.key_data(key)")
    return generator, np.asarray(jax.random.key_data(key))


def _decode(state: Any) -> Any:
    generator, words = checked_tuple(state, _NAME, str, np.ndarray)
    if words.dtype != np.uint32:
        raise damaged(_NAME)
    # `wrap_key_data` checks the generator's name and the data's shape.
    return jax.random.wrap_key_data(jax.numpy.array(words), impl=generator)


_KIND = value_kind(_NAME, _encode, _decode, feature="library values", shared=True)
KINDS: dict[type, Kind] = {}
OTHER_KINDS = [_KIND]


def kind_of(cls: type) -> Kind | None:
    """Match the class by name, since JAX does not export it."""
    return _KIND if cls.__name__ == "PRNGKeyArray" else None
