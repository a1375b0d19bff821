"""`treepack verify`"""

from __future__ import annotations

import argparse
import os

from treepack import _native
from treepack.cli import _datasets, _frames, _terminal

SUMMARY = "check every frame of each file or dataset, without needing its classes or libraries"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", metavar="FILE", type=_terminal.local_path, nargs="+", help="or a dataset's folder"
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="print only what is wrong")


def run(arguments: argparse.Namespace) -> int:
    status = _terminal.OK
    for path in arguments.files:
        try:
            is_folder = os.path.isdir(path)
            verdict, own = _datasets.verify(path) if is_folder else (_verify(path), _terminal.OK)
        except _terminal.EXPECTED as error:
            status = max(status, _terminal.report(path, error))
            continue
        status = max(status, own)
        if own == _terminal.OK and not arguments.quiet:
            print(_terminal.printable(f"{path}: {verdict}"), flush=True)
    return status


def _verify(path: str) -> str:
    file = _frames.open_file(path)
    frames = unprotected = 0
    with _terminal.progress(path, file.size) as bar:
        for number, offset, frame in _frames.split(file):
            with _frames.blaming(number, offset):
                _native.verify(frame)
            frames += 1
            unprotected += not frame.checksum
            bar.update(frame.size)
    if not unprotected:
        scope = "checksum matches" if frames == 1 else "checksums match"
    else:
        which = "no checksum" if unprotected == frames else f"{unprotected:,} with no checksum"
        scope = f"{which}, so a changed value would not show"
    return f"ok ({_terminal.counted(frames, 'frame')}, {_terminal.size(file.size)}, {scope})"
