"""Support for torch. What users import by name is in `treepack.torch`.

`arrays` has dense tensors, and `backend` copies them to and from a GPU. `kinds`, `tensors` and
`values` have the other types.
"""
