"""Plain `collate()` gives what `default_collate` gives, and fails where that fails."""

import collections
import random
import types

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate, default_convert

from support.batches import assert_same_batch
from treepack import Ragged, UnpackError
from treepack.torch import _loader, _private, collate

Pair = collections.namedtuple("Pair", "left right")
MAPPINGS = dict, collections.OrderedDict, collections.UserDict, types.MappingProxyType
SEQUENCES = list, tuple, collections.deque, collections.UserList
SCALARS = int, float, bool, str, np.float32, np.float64, np.uint8, np.bool_, np.str_, complex
DTYPES = "?", "u1", "i4", "i8", "f2", "f4", "f8", "c8"
ODDITIES = None, b"raw", 2**70, {1}, range(2), np.array(["a"]), np.zeros(1, "M8[s]")


def field(rng, depth):
    """A function that makes one field of each sample. A few samples differ from the others."""
    choice = rng.randrange(7 if depth else 3)
    if choice == 0:
        cls = rng.choice(SCALARS)
        return lambda: cls(rng.randrange(9))
    if choice in (1, 2):
        return arrays(rng, torch.from_numpy if choice == 1 else np.asarray)
    items = [varied(rng, depth - 1) for _ in range(2 if choice == 3 else rng.randrange(4))]
    if choice == 3:
        return lambda: Pair(*(item() for item in items))

    def made():
        return [item() for item in items[rng.random() < 0.03 :]]

    if choice == 4:
        sequence = rng.choice(SEQUENCES)
        return lambda: sequence(made())
    mapping = rng.choice(MAPPINGS)
    return lambda: mapping(dict(zip("abc", made(), strict=False)))


def arrays(rng, convert):
    dtype, shape = rng.choice(DTYPES), [rng.randrange(4) for _ in range(rng.randrange(4))]

    def make():
        own_shape = [size + (rng.random() < 0.02) for size in shape]
        own_dtype = rng.choice(DTYPES) if rng.random() < 0.05 else dtype
        values = np.random.default_rng(rng.randrange(99)).integers(0, 9, own_shape)
        return convert(np.array(values, own_dtype, order=rng.choice("CF")))

    return make


def varied(rng, depth):
    usual, other = field(rng, depth), field(rng, depth)
    makers = usual, other, lambda: rng.choice(ODDITIES)
    return lambda: rng.choices(makers, [100, 2, 1])[0]()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(4))
def test_random_samples(seed):
    rng, ours, outcomes = random.Random(seed), collate(), collections.Counter()
    for _ in range(1500):
        make = varied(rng, rng.randrange(4))
        samples = rng.choice([list, tuple])(make() for _ in range(rng.randint(1, 5)))
        try:
            expected = default_collate(samples)
        except Exception as error:
            with pytest.raises(type(error)):
                ours(samples)
            outcomes["failed"] += 1
        else:
            assert_same_batch(ours(samples), expected)
            outcomes["collated"] += 1
    assert outcomes["collated"] > 800 and outcomes["failed"] > 100


@pytest.mark.parametrize("row", [np.arange, torch.arange, lambda size: [0] * size])
def test_rows_of_different_lengths_are_an_error_that_says_what_to_pass(row):
    samples = [{"label": 0, "text": Pair(0, {"ids": row(size)})} for size in (2, 2, 3)]
    with pytest.raises(RuntimeError) as caught:
        list(DataLoader(samples, 3, num_workers=1, collate_fn=collate(), timeout=60))
    for part in "['text']['right']['ids']", "[3] in sample 2", "ragged=['ids']", "pad={'ids': 0}":
        assert part in str(caught.value)
    assert collate(ragged=["ids"])(samples)["text"].right["ids"].lengths.tolist() == [2, 2, 3]
    assert collate(pad={"ids": 0})(samples)["text"].right["ids"].shape == (3, 3)


def test_a_field_that_is_not_named_is_collated_as_torch_does():
    samples = [{"ids": [1] * size, "mask": [1] * size} for size in (1, 2)]
    with pytest.raises(RuntimeError, match="mask"):
        collate(ragged=["ids"])(samples)


def test_a_last_batch_of_one_sample_has_the_type_of_the_others():
    samples = [{"tokens": np.arange(1 + n % 7)} for n in range(65)]
    batches = DataLoader(samples, 8, collate_fn=collate(ragged=["tokens"]))
    assert [type(batch["tokens"]) for batch in batches] == [Ragged] * 9


def test_a_mapping_is_rebuilt_with_its_own_update():
    class Logged(dict):
        def update(self, fields):
            super().update(fields, updated=True)

    sample = Logged(x=np.ones(2))
    assert_same_batch(collate()([sample] * 2), default_collate([sample] * 2))
    assert_same_batch(collate(default_convert)(sample), default_convert(sample))


def test_under_a_torch_that_has_moved_its_private_names(monkeypatch):
    monkeypatch.setitem(_private.COLLATE_HANDLERS, Pair, lambda batch, **_: "the user's")
    monkeypatch.setattr(_private, "COLLATE_HANDLERS", None)
    monkeypatch.setattr(_private, "ExceptionWrapper", None)
    samples = [{"x": np.ones(2), "pair": Pair(1, 2)}] * 2
    [batch] = DataLoader(samples, 2, num_workers=1, collate_fn=collate(), timeout=60)
    assert batch["pair"] == "the user's" and batch["x"].tolist() == [[1, 1], [1, 1]]
    batch = collate(ragged=["x"])([{"x": np.ones(size), "y": np.ones(1)} for size in (1, 2)])
    assert batch["x"].lengths.tolist() == [1, 2] and batch["y"].shape == (2, 1)
    with pytest.raises(UnpackError):
        _loader._receive(b"not a frame", "cpu")
