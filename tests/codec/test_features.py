"""Feature bits are defined in the format crate alone, and a kind cannot lose its own."""

import contextlib
import re

import pytest

from support.pages import ROOT
from support.roundtrip import feature_bits
from support.states import class_of_kind
from treepack import PackError, _native, pack
from treepack._types.kind import REPLACE, VALUE, Kind


@pytest.fixture
def instance_of():
    """Makes an object of a new built-in type, which has the given kind."""

    def make(flavor, feature):
        kind = Kind(flavor, "toy", lambda rows: [0] * len(rows), feature=feature)
        return stack.enter_context(class_of_kind(kind))()

    with contextlib.ExitStack() as stack:
        yield make


def test_the_manual_lists_every_feature():
    page = (ROOT / "docs/format.md").read_text(encoding="utf-8")
    table = page.partition("| Feature bit |")[2].partition("\n\n")[0]
    rows = re.findall(r"^\| (\d+) \| ([^|]+) \|", table, re.MULTILINE)
    assert {name: int(bit) for bit, name in rows if int(bit) >= 16} == _native.FEATURES


@pytest.mark.parametrize("flavor", [VALUE, REPLACE])
def test_a_frame_names_the_feature_of_its_kind(instance_of, flavor):
    for name, bit in _native.FEATURES.items():
        instance = instance_of(flavor, bit)
        # A checksum rules out the short header, which has the bits and no names.
        assert name.encode() in pack(instance, checksum=True)
        assert feature_bits(pack(instance)) & bit


@pytest.mark.parametrize("allow_pickle", [False, True])
@pytest.mark.parametrize(
    ("flavor", "feature", "cause"),
    [(VALUE, 1 << 30, "feature bits"), (VALUE, 1, "feature bits"), (100, 0, "flavor 100")],
)
def test_an_unknown_code_is_an_error(instance_of, flavor, feature, cause, allow_pickle):
    with pytest.raises(PackError, match=f"toy has unknown {cause}"):
        pack([instance_of(flavor, feature)], allow_pickle=allow_pickle)
