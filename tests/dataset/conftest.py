from files.conftest import cli  # noqa: F401
