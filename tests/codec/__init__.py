"""The codec, tested through its public API."""
