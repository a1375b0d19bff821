"""NumPy's dtypes, record arrays and random generators."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import random

from treepack._types.kind import Kind, checked_tuple, damaged, value_kind
from treepack.errors import PackError

_GENERATOR, _RANDOM_STATE, _RECORDS = "numpy.Generator", "numpy.RandomState", "numpy.recarray"
_BIT_GENERATORS: dict[str, Any] = {
    cls.__name__: cls
    for cls in (random.MT19937, random.PCG64, random.PCG64DXSM, random.Philox, random.SFC64)
}
# These generators index their state with a position that NumPy does not check. For each, this has
# the path of keys to the position in the state dict, and the largest valid position.
_POSITIONS = {"MT19937": (("state", "pos"), 624), "Philox": (("buffer_pos",), 4)}
# Seeding takes time in proportion to the pool's size times the seed's, so both are limited. This
# is the seed's limit, in 32-bit words.
_MAX_SEED_WORDS = 1024
_MAX_POOL_SIZE = 64


def _encode_dtype(dtype: np.dtype[Any]) -> Any:
    """Store a dtype as an empty array. A subarray dtype's shape becomes the trailing axes."""
    empty = np.ndarray(0, dtype)
    if (restored := _decode_dtype(empty)) != dtype or restored.metadata != dtype.metadata:
        raise PackError(f"no array has the dtype {dtype} as it is: pack its description")
    return empty


def _decode_dtype(empty: Any) -> np.dtype[Any]:
    if type(empty) is not np.ndarray or empty.shape[:1] != (0,):
        raise damaged("numpy.dtype")
    dtype: np.dtype[Any] = empty.dtype
    return np.dtype((dtype, empty.shape[1:])) if empty.ndim > 1 else dtype


def _encode_records(records: Any) -> Any:
    if vars(records):
        raise PackError(f"the recarray's attribute {min(vars(records))!r} would be lost: delete it")
    plain = records.view(np.ndarray)
    return plain if plain.dtype.names is None else plain.view(np.dtype((np.void, plain.dtype)))


def _decode_records(plain: Any) -> Any:
    if type(plain) is not np.ndarray:
        raise damaged(_RECORDS)
    return plain.view(np.recarray)


def _encode_random_state(generator: Any) -> Any:
    state = generator.get_state(legacy=False)
    return _encode_bit_generator(generator._bit_generator), state["gauss"] if state[
        "has_gauss"
    ] else None


def _decode_random_state(state: Any) -> random.RandomState:
    stored, gauss = checked_tuple(state, _RANDOM_STATE, None, None)
    if gauss is not None and type(gauss) is not float:
        raise damaged(_RANDOM_STATE)
    generator = random.RandomState(bits := _decode_bit_generator(stored))
    generator.set_state({**bits.state, "has_gauss": int(gauss is not None), "gauss": gauss or 0.0})
    return generator


def _encode_bit_generator(bits: Any) -> Any:
    if type(bits) not in _BIT_GENERATORS.values():
        raise PackError(f"a Generator on {type(bits).__name__} is not one of NumPy's own")
    # The seed is stored too, because `spawn` derives new generators from it.
    seed = bits.seed_seq
    if seed is None:
        return bits.state, None
    if type(seed) is not random.SeedSequence or not _is_plain_seed(fields := _seed_fields(seed)):
        raise PackError("the Generator's seed is not a SeedSequence of a few ints")
    return bits.state, fields


def _seed_fields(seed: Any) -> tuple[Any, ...]:
    return seed.entropy, seed.spawn_key, seed.pool_size, seed.n_children_spawned


def _is_plain_seed(fields: Any) -> bool:
    """Whether the fields of a `SeedSequence` hold only ints, and are within the limits."""
    entropy, key, pool_size, _ = checked_tuple(fields, _GENERATOR, None, tuple, int, int)
    is_flat = type(entropy) in (list, tuple, range) or (
        type(entropy) is np.ndarray and entropy.ndim == 1
    )
    if is_flat and len(entropy) > _MAX_SEED_WORDS:
        return False
    numbers = [*(entropy if is_flat else [entropy]), *key]
    if not all(isinstance(number, int | np.integer) for number in numbers):
        return False
    words = sum(1 + int(number).bit_length() // 32 for number in numbers)
    return bool(words <= _MAX_SEED_WORDS and pool_size <= _MAX_POOL_SIZE)


def _decode_bit_generator(stored: Any) -> Any:
    state, fields = checked_tuple(stored, _GENERATOR, dict, None)
    name = state.get("bit_generator")
    if type(name) is not str or name not in _BIT_GENERATORS:
        raise damaged(_GENERATOR)
    if name in _POSITIONS:
        position, (path, largest) = state, _POSITIONS[name]
        for key in path:
            position = position[key]
        if type(position) is not int or not 0 <= position <= largest:
            raise damaged(_GENERATOR)
    if fields is None:
        bits = _BIT_GENERATORS[name](0)
        bits.__setstate__((state, None))
    elif _is_plain_seed(fields):
        entropy, key, pool_size, spawned = fields
        seed = random.SeedSequence(
            entropy, spawn_key=key, pool_size=pool_size, n_children_spawned=spawned
        )
        bits = _BIT_GENERATORS[name](seed)
    else:
        raise damaged(_GENERATOR)
    bits.state = state
    return bits


_DTYPE = value_kind("numpy.dtype", _encode_dtype, _decode_dtype, feature="more types")
KINDS: dict[type, Kind] = {
    np.dtype: _DTYPE,
    random.Generator: value_kind(
        _GENERATOR,
        lambda generator: _encode_bit_generator(generator.bit_generator),
        lambda state: random.Generator(_decode_bit_generator(state)),
        feature="more types",
        shared=True,
        cost=lambda _: 4096,
    ),
    random.RandomState: value_kind(
        _RANDOM_STATE,
        _encode_random_state,
        _decode_random_state,
        feature="library values",
        shared=True,
        cost=lambda _: 4096,
    ),
    np.recarray: value_kind(
        _RECORDS, _encode_records, _decode_records, feature="library values", shared=True
    ),
}


def kind_of(cls: type) -> Kind | None:
    """Each sort of dtype has its own subclass of `np.dtype`."""
    return _DTYPE if issubclass(cls, np.dtype) else None
