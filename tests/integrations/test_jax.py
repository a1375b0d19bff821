"""JAX's arrays and keys. They get a process of their own: JAX starts threads, and tests fork."""

import numpy as np
import pytest

import treepack
from golden.jax_cases import JAX_CASES
from support.compare import assert_same
from support.programs import run_function
from treepack import Ragged, UnpackError, pack, unpack
from treepack.cli import main


def test_arrays_and_keys_come_back_as_themselves():
    run_function(check_values)


def facts(array):
    import jax

    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    data = jax.random.key_data(array) if is_key else array
    return type(array), str(array.dtype), data.weak_type, np.asarray(data)


def check_values():
    import jax
    from jax import numpy as jnp

    for case in JAX_CASES:
        assert main(["verify", str(case.path)]) == main(["inspect", str(case.path)]) == 0
        for tree in treepack.load(case.path), unpack(pack(case.expected())):
            assert_same([*map(facts, tree.values())], [*map(facts, case.expected().values())])

    ones, key = jnp.ones((40, 40)), jax.random.key(1, impl="rbg")
    values = [ones, jnp.full(3, 2), jnp.zeros((0, 2), bool), jnp.ones(2, jnp.int4), key, ones]
    back = unpack(pack(values))
    assert_same([*map(facts, back)], [*map(facts, values)])
    assert back[0] is back[-1]
    assert jax.random.uniform(back[-2]) == jax.random.uniform(key)
    assert isinstance(unpack(pack(Ragged(ones, [0, 1, 40]))).values, jax.Array)

    frame = pack([ones])
    assert b"library values" in frame
    for plain in unpack(frame, arrays="numpy")[0], treepack.view(frame)[0]:
        assert_same(plain, np.ones((40, 40), np.float32))

    jax.config.update("jax_enable_x64", True)
    wide = pack(jnp.array([2**40]))
    assert unpack(wide).tolist() == [2**40]
    jax.config.update("jax_enable_x64", False)
    with pytest.raises(UnpackError, match="jax_enable_x64"):
        unpack(wide)
