"""`pack_into` never writes over pointers, however deep in an item they lie."""

import numpy as np
import pytest

from treepack import PackError, pack_into, unpack


@pytest.mark.parametrize(
    "fields", [[("a", "O")], [("a", "O"), ("b", "i8")], [("a", [("b", "O", (2,))])]], ids=str
)
def test_a_destination_with_objects_in_its_fields(fields):
    with pytest.raises(PackError, match="holds objects"):
        pack_into([1, 2, 3], memoryview(np.zeros(100, fields)))


def test_a_destination_with_a_field_named_like_the_code_for_objects():
    buffer = memoryview(np.zeros(100, [("O", "i8")]))
    pack_into([1, 2, 3], buffer)
    assert unpack(buffer) == [1, 2, 3]
