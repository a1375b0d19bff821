"""Fractions, typed arrays, namespaces, exceptions, dtypes and random generators."""

import argparse
import array
import builtins
import fractions

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treepack
from support import strategies
from support.programs import run_function
from support.roundtrip import refusal, round_trip, round_trip_everywhere
from support.states import with_state
from treepack import UnpackError, pack, unpack, view

BIT_GENERATORS = ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"]


@strategies.quick
@given(st.fractions() | strategies.dtypes | st.builds(argparse.Namespace, a=strategies.trees))
def test_any_value(value):
    round_trip_everywhere(value)


@pytest.mark.parametrize("code", "bBhHiIlLqQfd")
def test_typed_arrays(code):
    round_trip_everywhere(array.array(code, [0, 1, 127]))
    round_trip(array.array(code))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_array_of_text():
    round_trip(array.array("u", "a名\0"))


@pytest.mark.parametrize(
    "dtype", ["O", "U", "S", "V", "M8", "(2,3)f4", "i4,O", np.dtype("u1,f8", align=True)]
)
def test_odd_dtypes(dtype):
    assert round_trip(np.dtype(dtype)).isalignedstruct == np.dtype(dtype).isalignedstruct


def test_a_namespace_is_a_mapping_with_attributes():
    assert view(pack(argparse.Namespace(rate=0.5)))["rate"] == 0.5
    assert refusal([argparse.Namespace(hook=print)]).path == "tree[0].hook"


def raised(call, *arguments):
    with pytest.raises(BaseException) as caught:
        call(*arguments)
    return caught.value


def test_every_built_in_exception():
    simple = [
        cls("why", 3)
        for cls in vars(builtins).values()
        if isinstance(cls, type)
        and issubclass(cls, BaseException)
        and not issubclass(cls, UnicodeError | BaseExceptionGroup | SyntaxError)
    ]
    changed, noted = OSError("text"), KeyError(np.arange(2))
    changed.errno = 2
    noted.add_note("a note")
    real = [
        raised(open, "/no/such/file"),
        raised(b"a\xff".decode),
        raised("名".encode, "ascii"),
        raised(compile, "1 +", "file.py", "exec"),
        raised(__import__, "no_such_module"),
        raised(getattr, print, "lacking"),
        BlockingIOError(11, "again", 5),
        ExceptionGroup("several", [ValueError(1), ExceptionGroup("more", [noted])]),
        BaseExceptionGroup("urgent", [KeyboardInterrupt()]),
    ]
    assert len(simple) > 50
    for error in *simple, *real, changed, noted:
        back = round_trip([error])[0]
        assert (str(back), back.__traceback__) == (str(error), None)
    assert unpack(pack(real[6])).characters_written == 5


@pytest.mark.parametrize("name", BIT_GENERATORS)
@pytest.mark.parametrize("seed", [None, 7, [1, 2**70], np.arange(3)])
def test_a_generator_goes_on_where_it_was(name, seed):
    generator = np.random.Generator(getattr(np.random, name)(seed))
    generator.spawn(2), generator.random(3, np.float32)
    back, same = unpack(pack([generator, generator]))
    assert back is same and type(back.bit_generator) is type(generator.bit_generator)
    assert back.random(999, np.float32).tolist() == generator.random(999, np.float32).tolist()
    assert back.spawn(1)[0].random() == generator.spawn(1)[0].random()


def test_a_generator_with_no_seed():
    generator = np.random.Generator(np.random.Philox(key=3))
    assert unpack(pack(generator)).random() == generator.random()


def twister(position):
    return {"bit_generator": "MT19937", "state": {"key": np.ones(624, "u4"), "pos": position}}


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("fractions.Fraction", (1, 0)),
        ("fractions.Fraction", "1e999999999"),
        ("array.array", ("b", np.array([300]))),
        ("array.array", ("i", np.ones(2))),
        ("numpy.dtype", "f4"),
        ("numpy.Generator", (twister(-1), None)),
        ("numpy.Generator", (twister(10**6), None)),
        ("numpy.Generator", (twister(0), (1, (), 10**9, 0))),
        ("numpy.Generator", ({"bit_generator": "seed"}, None)),
        ("builtins.ValueError", ((), {"__class__": 1}, {})),
        ("builtins.UnicodeDecodeError", ((), {"object": b"a", "start": -9, "reason": ""}, {})),
        ("builtins.eval", ("1",)),
    ],
)
def test_damaged_states(name, state):
    with pytest.raises(UnpackError):
        unpack(with_state(name, state))


def test_a_crafted_state_is_read_as_a_real_one():
    assert unpack(with_state("numpy.Generator", (twister(624), None))).random() < 1


def test_a_user_s_register_wins():
    run_function(register_over_built_in_kinds)


def register_over_built_in_kinds():
    native = pack(third := fractions.Fraction(1, 3))
    treepack.register(
        fractions.Fraction, name="fractions.Fraction", encode=str, decode=lambda text: f"own {text}"
    )
    treepack.register(Exception, encode=repr, decode=str, subclasses=True)
    assert unpack(pack([third, KeyError(1)])) == ["own 1/3", "KeyError(1)"]
    assert unpack(native) == third
