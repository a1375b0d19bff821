"""Support for pandas.

The state of one pandas object holds others as they are: a frame's state holds its index, for
example. The codec then splits those in turn.
"""

from treepack._libraries.pandas import columns, dtypes, frames, offsets, scalars

KINDS = columns.KINDS | dtypes.KINDS | frames.KINDS | offsets.KINDS | scalars.KINDS
