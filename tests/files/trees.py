import numpy as np


def sample(seed=0):
    """A small tree with scalars, ragged rows, records and a tied array."""
    rng = np.random.default_rng(seed)
    tied = rng.random((4, 3), dtype=np.float32)
    return {
        "step": seed,
        "name": "naïve 東京",
        "rows": [rng.integers(100, size=n, dtype=np.int32) for n in (3, 0, 5)],
        "records": [{"id": i, "score": i / 2} for i in range(3)],
        "embedding": tied,
        "head": tied,
    }


def large(seed=0, size=1 << 20):
    """One array of `size` bytes that does not shrink, and one that does."""
    noise = np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)
    return {"noise": noise, "steps": np.arange(size // 4, dtype=np.int32) // 100}
