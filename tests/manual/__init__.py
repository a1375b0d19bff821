"""The README and the docs."""
