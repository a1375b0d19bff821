"""Support for pyarrow."""
