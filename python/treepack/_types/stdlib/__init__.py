"""The kinds of the standard library's types."""
