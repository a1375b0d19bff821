"""Tells Lightning that the batch size of a `Ragged` is its number of rows.

Lightning weighs each logged value by its batch's size, which it takes from the first tensor in the
batch. It has no public hook for another type, so this adds a case to its private function. Under a
version without that function, Lightning skips a `Ragged` as it skips a string.
"""

import functools
import sys

_MODULES = "lightning.pytorch.utilities.data", "pytorch_lightning.utilities.data"


def register_batch_type(cls: type) -> None:
    """Make Lightning, if it is imported, take the length of a `cls` as the batch size."""
    for module in map(sys.modules.get, _MODULES):
        names = vars(module) if module else {}
        find_sizes = names.get("_extract_batch_size")
        if find_sizes and not hasattr(find_sizes, "registry"):
            extended = functools.singledispatch(find_sizes)
            extended.register(cls, lambda batch: iter([len(batch)]))
            names["_extract_batch_size"] = extended
