"""Support for torch."""
