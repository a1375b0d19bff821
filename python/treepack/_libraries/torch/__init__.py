"""Support for torch. What users import by name is in `treepack.torch`.

`arrays` has dense tensors, on the host and on a GPU. `kinds`, `tensors` and `values` have the other
types.
"""
