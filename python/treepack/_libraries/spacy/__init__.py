"""Support for spaCy."""
