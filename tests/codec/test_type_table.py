"""The table of built-in types: it agrees with its modules, and loads them only when needed."""

import datetime
import subprocess
import sys

import numpy as np
import pytest

import treepack
from support.type_table import check_entry
from treepack._native import NUMPY_SCALAR
from treepack._types.table import TABLE

WITHOUT_EXTRAS = [entry for entry in TABLE if entry.kinds and "_libraries" not in entry.kinds]


@pytest.mark.parametrize("entry", WITHOUT_EXTRAS, ids=lambda entry: entry.kinds)
def test_each_class_and_name_leads_to_its_kind(entry):
    check_entry(entry)


def test_array_libraries_have_distinct_codes_that_fit_a_byte():
    codes = [NUMPY_SCALAR, *(entry.arrays.code for entry in TABLE if entry.arrays)]
    assert len(set(codes)) == len(codes)
    assert all(0 <= code < 256 for code in codes)


def imports_of(script):
    """The modules that a fresh process imports to run `script`, once it has imported treepack."""
    start = "import sys, numpy as np, treepack; before = {*sys.modules}"
    program = f"{start}\n{script}\nprint(*sys.modules.keys() - before)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def test_a_plain_message_of_arrays_imports_nothing():
    tree = "{'x': np.ones((2, 3)), 'rows': [np.arange(n) for n in range(50)], 'id': np.int8(1)}"
    assert imports_of(f"treepack.unpack(treepack.pack({tree}))") == set()


def test_a_type_imports_only_its_own_kinds():
    loaded = imports_of("import datetime as d; treepack.unpack(treepack.pack(d.date.min))")
    assert {entry.kinds for entry in TABLE if f"treepack.{entry.kinds}" in loaded} == {
        "_types.stdlib.times"
    }
    assert not {"uuid", "decimal", "zoneinfo", "dataclasses", "numpy.random", "ctypes"} & loaded


def test_a_stored_name_imports_its_kinds():
    frame = treepack.pack([treepack.Ragged.from_arrays([np.ones(2)]), np.ma.masked, 1j])
    checks = "assert (len(rows[0]), masked is np.ma.masked, number) == (2, True, 1j)"
    loaded = imports_of(f"rows, masked, number = treepack.unpack({frame!r}); {checks}")
    assert "treepack.ragged" in loaded
    assert "treepack.channel" not in loaded


def test_a_metaclass_that_has_every_attribute_makes_no_record():
    class Anything(type):
        def __getattr__(cls, name):
            return name

    class Odd(metaclass=Anything):
        pass

    with pytest.raises(treepack.PackError, match="encode and decode hooks"):
        treepack.pack(Odd())


def test_a_type_can_be_met_first_while_the_interpreter_shuts_down(tmp_path):
    script = """
import collections, datetime, enum, sys, treepack
treepack.pack(collections.Counter())
Stage = enum.Enum("Stage", "done")
class Run:
    def __init__(self, path):
        self.path, self.tree = path, [datetime.date(2026, 1, 2), range(3), Stage.done]
    def __del__(self):
        assert sys.meta_path is None, "imports should have stopped working"
        treepack.save(self.tree, self.path)
run = Run(sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "last"], check=True)
    assert list(treepack.view(tmp_path / "last")) == [datetime.date(2026, 1, 2), range(3), "done"]
