"""The type table's entries for optional libraries."""

import pytest
import torch

import treepack
from support.programs import run_function
from support.type_table import check_entry
from treepack._types.table import TABLE

OF_LIBRARIES = [entry for entry in TABLE if entry.kinds and "_libraries" in entry.kinds]


@pytest.mark.parametrize("entry", OF_LIBRARIES, ids=lambda entry: entry.kinds)
def test_each_class_and_name_leads_to_its_kind(entry):
    check_entry(entry)


def test_a_user_s_register_wins_over_an_adapter():
    run_function(register_over_an_adapter)


def register_over_an_adapter():
    stored = treepack.pack(torch.Size([2, 3]))
    treepack.register(torch.Size, name="size", encode=len, decode=str)
    assert treepack.unpack(treepack.pack(torch.Size([2, 3]))) == "2"
    assert treepack.unpack(stored) == torch.Size([2, 3])

    class Other:
        pass

    treepack.register(Other, name="torch.device", encode=repr, decode=str)
    with pytest.raises(treepack.PackError, match="stands for another class"):
        treepack.pack(torch.device("cpu"))
