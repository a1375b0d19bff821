"""What the commands print: sizes, safe text, one-line errors and progress."""

from __future__ import annotations

import argparse
import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from treepack._io.paths import refuse_url
from treepack.errors import TreepackError

OK, BAD_CONTENT, TROUBLE = 0, 1, 2
# What a file, or the machine, can be blamed for. Anything else is a bug, and shows its traceback.
EXPECTED = (TreepackError, OSError, ImportError, MemoryError)

_TICK_SECONDS = 0.5


def local_path(argument: str) -> str:
    """The `type` of an argument that is a path."""
    try:
        refuse_url(argument)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{argument} is a URL: pass a local path") from None
    return argument


def printable(text: str) -> str:
    """`text` on one line, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def size(count: int) -> str:
    value = float(count)
    for unit in ("B", "kB", "MB", "GB"):
        if value < 999.5:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value:,.2f} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def warn(path: str, message: str) -> None:
    print(printable(f"treepack: {path}: {message}"), file=sys.stderr)


def report(path: str, error: BaseException) -> int:
    """Say in one line what is wrong with `path`, and return the exit status for that."""
    if isinstance(error, OSError) and error.strerror:
        warn(error.filename or path, error.strerror)
    else:
        warn(path, str(error) or "out of memory")
    return BAD_CONTENT if isinstance(error, TreepackError) else TROUBLE


@contextlib.contextmanager
def progress(label: str, total: int | None) -> Iterator[tqdm[Any]]:
    """A bar of bytes, which shows only on a terminal and only once the work has taken a while."""
    bar = tqdm(
        desc=printable(label),
        total=total,
        unit="B",
        unit_scale=True,
        delay=_TICK_SECONDS,
        miniters=0,
        leave=False,
        disable=None,
    )
    finished = threading.Event()

    # One step may be a single long call, through which the bar's clock should still run.
    def tick() -> None:
        while not finished.wait(_TICK_SECONDS):
            bar.update(0)

    ticker = threading.Thread(target=tick, daemon=True)
    with bar:
        ticker.start()
        try:
            yield bar
        finally:
            finished.set()
            ticker.join()
