"""pandas' types. Each holds the others as they are, and the codec takes those apart in turn."""

from treepack._libraries.pandas import columns, dtypes, frames, offsets, scalars

KINDS = columns.KINDS | dtypes.KINDS | frames.KINDS | offsets.KINDS | scalars.KINDS
