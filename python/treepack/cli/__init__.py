"""The `treepack` command."""

from __future__ import annotations

import argparse
import errno
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from treepack import __version__
from treepack.cli import _convert, _doctor, _inspect, _terminal, _verify

__all__ = ["main"]

# The exit statuses that a shell reports for a program killed by SIGINT and by SIGPIPE.
_INTERRUPTED, _PIPE_CLOSED = 130, 141
# On Windows, writing to a closed pipe can fail with EINVAL.
_CLOSED_PIPE_ERRORS = (errno.EPIPE, errno.EINVAL) if sys.platform == "win32" else (errno.EPIPE,)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        if error.errno not in _CLOSED_PIPE_ERRORS:
            raise
        # Python flushes stdout again at exit, which would print a second error for the closed pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return status


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Escape control characters, since argparse puts raw arguments in some messages."""
        super().error(_terminal.printable(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="treepack",
        description="Look inside, check and make treepack files.",
        epilog="Exit status: 0 if all is well, 1 for bad content, 2 if the work could not be done.",
    )
    parser.add_argument("--version", action="version", version=f"treepack {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    modules = {"inspect": _inspect, "verify": _verify, "convert": _convert, "doctor": _doctor}
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
