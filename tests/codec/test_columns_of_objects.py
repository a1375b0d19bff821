"""A kind of object, and an array library, are called once for a column."""

import importlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from support.programs import run_function
from treepack import PackError, UnpackError, pack, register, unpack, view
from treepack._arrays import lookup
from treepack._arrays.library import Library, Style
from treepack._types import table
from treepack._types.kind import VALUE, Kind


def add_to_the_table(entry, path, module):
    """Only for a fresh process, since the lookups cache what they read from the table."""
    table.TABLE += (entry,)
    sys.modules[f"treepack.{path}"] = module


class Ticket(SimpleNamespace):
    pass


def test_a_kind_needs_one_line_in_the_table_and_gets_whole_columns():
    run_function(pack_tickets)


def pack_tickets():
    calls = []

    def split(tickets):
        calls.append(len(tickets))
        return [ticket.number for ticket in tickets]

    def join(numbers):
        calls.append(len(numbers))
        return [Ticket(number=number) for number in numbers]

    module = SimpleNamespace(KINDS={Ticket: Kind(VALUE, f"{__name__}.Ticket", split, join)})
    entry = table.Entry(__name__, "_libraries.tickets", names=(f"{__name__}.Ticket",))
    add_to_the_table(entry, entry.kinds, module)
    tree = [{"seat": Ticket(number=number)} for number in range(100)]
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


def test_an_array_library_needs_one_line_in_the_table():
    frame = bytes.fromhex(run_function(pack_boxes))
    with pytest.raises(UnpackError, match="unknown library"):
        unpack(frame)
    assert view(frame)[0].tolist() == [0, 2, 4]


def pack_boxes():
    class Boxes(Library):
        def describe(self, arrays):
            for array in (box.array for box in arrays):
                style = Style(self.code, array.dtype)
                yield array, array.ctypes.data, array.shape, array.strides, style

        def wrap(self, arrays, dtype, marks):
            assert (len(arrays), dtype) == (2, "int16")
            return map(Boxed, arrays)

    arrays, module = (
        table.Arrays("_libraries.boxes", 200, (f"{__name__}.Boxed",)),
        SimpleNamespace(),
    )
    add_to_the_table(table.Entry("boxes", arrays=arrays), arrays.module, module)
    module.LIBRARY = Boxes("boxes")
    importlib.reload(lookup)
    frame = pack([Boxed(np.arange(6, dtype="i2")[::2]), Boxed(np.ones(1, "i2"))])
    assert [box.array.tolist() for box in unpack(frame)] == [[0, 2, 4], [1]]
    print(frame.hex())
