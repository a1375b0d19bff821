"""Golden frames of JAX's types. JAX starts threads, so a process that forks must not make them."""

from golden.cases import case, counting

JAX_CASES = []


@case(JAX_CASES, "jax/values")
def of_jax():
    import jax

    return {
        "array": jax.numpy.asarray(counting("f4", 2, 3), jax.numpy.bfloat16),
        "weak": jax.numpy.asarray(0.5),
        "key": jax.random.wrap_key_data(counting("u4", 3, 2), impl="threefry2x32"),
    }
