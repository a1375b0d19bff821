"""`treepack convert`"""

from __future__ import annotations

import argparse
import errno
import io
import os
from collections.abc import Callable

from treepack import _native, streams
from treepack.cli import _sources, _terminal
from treepack.files import _replacing

SUMMARY = "make a treepack file from msgpack (srsly, spaCy), .npy, .npz or safetensors"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="known by its content, not by its name")
    parser.add_argument("destination", metavar="DST")
    parser.add_argument("-f", "--force", action="store_true", help="replace DST if it exists")
    parser.add_argument("--checksum", action="store_true", help="add a checksum to each frame")
    parser.add_argument("--compress", choices=["lz4", "zstd"], help="compress each frame")
    parser.add_argument(
        "--metadata",
        action="store_true",
        help='keep the metadata of a safetensors file, under the key "__metadata__"',
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        source, frames, written = _convert(arguments)
    except _terminal.EXPECTED as error:
        return _terminal.report(arguments.source, error)
    if source.left_out:
        _terminal.warn(arguments.source, source.left_out)
    outcome = f"{_terminal.counted(frames, 'frame')}, {_terminal.size(written)}"
    print(_terminal.printable(f"{arguments.destination}: {outcome}, from {source.format}"))
    return _terminal.OK


def _convert(arguments: argparse.Namespace) -> tuple[_sources.Source, int, int]:
    source = _sources.open_source(arguments.source, keep_metadata=arguments.metadata)
    _check_free(arguments)
    total = os.path.getsize(arguments.source)

    def write(file: io.FileIO) -> tuple[int, int]:
        frames = written = 0
        put = _counting(streams._writer(file), bar.update)
        for tree in source.trees:
            plan = _native.Plan(tree, checksum=arguments.checksum, compress=arguments.compress)
            # Until the last tree is read, the source's size is the best guess at the total.
            bar.total = max(total, written + plan.size)
            written += plan.write_to(put)
            frames += 1
        # The work may have taken long enough for someone else to take the name.
        _check_free(arguments)
        return frames, written

    with _terminal.progress(arguments.destination, total) as bar:
        return source, *_replacing.replace(arguments.destination, write)


def _check_free(arguments: argparse.Namespace) -> None:
    path = arguments.destination
    if not arguments.force and os.path.lexists(path) and not os.path.isdir(path):
        raise FileExistsError(errno.EEXIST, "File exists; pass --force to replace it", path)


def _counting(
    put: Callable[[memoryview], None], count: Callable[[int], object]
) -> Callable[[memoryview], None]:
    def put_and_count(data: memoryview) -> None:
        for start in range(0, len(data), streams._CHUNK):
            with data[start : start + streams._CHUNK] as chunk:
                put(chunk)
                count(len(chunk))

    return put_and_count
