"""Support for CuPy."""
