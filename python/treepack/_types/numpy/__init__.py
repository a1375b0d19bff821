"""The kinds of NumPy's types, other than the plain arrays that the native module packs."""
