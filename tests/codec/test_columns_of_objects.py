"""A kind of object, and an array library, are called once for a column."""

import sys
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

from treepack import PackError, UnpackError, _types, pack, register, registry, unpack, view
from treepack._arrays import library
from treepack._types.kind import VALUE, Kind


def test_a_kind_gets_whole_columns(monkeypatch):
    calls = []

    def split(column):
        calls.append(len(column))
        return [it.as_integer_ratio() for it in column]

    def join(states):
        calls.append(len(states))
        return [Fraction(*state) for state in states]

    kind = Kind(VALUE, "Fraction", split, join)
    monkeypatch.setitem(_types.BUILT_IN, Fraction, kind)
    monkeypatch.setitem(registry._BUILT_IN_BY_NAME, (VALUE, "Fraction"), kind)
    tree = [{"share": Fraction(1, n)} for n in range(1, 101)]
    assert unpack(pack(tree)) == tree
    assert calls == [100, 100]


def test_stop_iteration_in_a_hook_ends_no_column():
    class Number(SimpleNamespace):
        pass

    def check(value, bad):
        if value == bad:
            raise StopIteration
        return value

    register(Number, encode=lambda it: check(it.value, 3), decode=lambda value: check(value, 1))
    with pytest.raises(PackError, match=r"tree\[3\]: StopIteration"):
        pack([Number(value=n) for n in range(5)])
    with pytest.raises(UnpackError, match=r"tree\[1\]: StopIteration"):
        unpack(pack([Number(value=n) for n in range(3)]))


class Boxed:
    def __init__(self, array):
        self.array = array


def test_an_array_library_needs_one_line_in_the_table(monkeypatch):
    class Boxes(library.Library):
        __module__ = "treepack._libraries.boxes.arrays"

        def describe(self, arrays):
            for array in (box.array for box in arrays):
                style = library.Style(self.code, array.dtype)
                yield array, array.ctypes.data, array.shape, array.strides, style

        def wrap(self, arrays, dtype, marks):
            assert (len(arrays), dtype) == (2, "int16")
            return map(Boxed, arrays)

    with monkeypatch.context() as patch:
        patch.setitem(library._LIBRARIES, 200, ("boxes", f"{__name__}.Boxed"))
        patch.setitem(sys.modules, Boxes.__module__, SimpleNamespace(LIBRARY=Boxes()))
        frame = pack([Boxed(np.arange(6, dtype="i2")[::2]), Boxed(np.ones(1, "i2"))])
        assert [it.array.tolist() for it in unpack(frame)] == [[0, 2, 4], [1]]
    library.with_code.cache_clear()
    with pytest.raises(UnpackError, match="unknown library"):
        unpack(frame)
    assert view(frame)[0].tolist() == [0, 2, 4]
