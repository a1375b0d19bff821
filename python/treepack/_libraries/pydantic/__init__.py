"""Support for pydantic."""
