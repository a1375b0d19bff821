"""Support for msgspec."""
