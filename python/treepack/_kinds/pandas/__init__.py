"""pandas' types. Each holds the others as they are, and the codec takes those apart in turn."""

from treepack._kinds.pandas import columns, frames, scalars

KINDS = columns.KINDS | frames.KINDS | scalars.KINDS
