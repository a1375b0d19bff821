"""`treepack inspect`"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterator
from typing import Any

from treepack.cli import _frames, _terminal
from treepack.cli._summary import Node, summarise
from treepack.errors import UnpackError

SUMMARY = "show a file's types, shapes and sizes, without loading its data or needing its classes"

# Deeper than anyone reads, and well within Python's limit on recursion.
_MAX_DEPTH = 100
_LONGEST_TEXT = 60
# Smaller sizes are left out of the tree, as clutter.
_NOTABLE_BYTES = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--json", action="store_true", help="print JSON")
    for name, default, least, meaning in [
        ("--frame", 0, 0, "the frame to show, in a file of several"),
        ("--limit", 30, 1, "the most keys of a dict to show one by one"),
        ("--depth", 10, 0, "the most levels to show"),
    ]:
        text = f"{meaning} (default: {default})"
        parser.add_argument(name, metavar="N", type=_at_least(least), default=default, help=text)


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return number


def run(arguments: argparse.Namespace) -> int:
    path = arguments.file
    try:
        content = _frames.open_file(path)
        with _terminal.progress(path, len(content)) as bar:
            frame, frames, damage = _find(content, arguments.frame, bar.update)
            if frame is None:
                found = _terminal.counted(frames, "frame")
                _terminal.warn(path, f"no frame {arguments.frame}: it has {found}, counted from 0")
                return _terminal.TROUBLE
            with _frames.blaming(frame.number, frame.offset):
                depth = min(arguments.depth, _MAX_DEPTH)
                tree = summarise(frame.data, limit=arguments.limit, depth=depth)
    except _terminal.EXPECTED as error:
        return _terminal.report(path, error)
    report = {
        "file": path,
        "size": len(content),
        "frames": frames,
        "frame": frame.number,
        "frame_size": len(frame.data),
        "checksum": frame.checksum,
        "compress": frame.compress,
        "tree": tree,
    }
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        for line in _heading(report), *_lines("", tree, ""):
            print(_terminal.printable(line))
    return _terminal.report(path, damage) if damage else _terminal.OK


def _find(
    content: memoryview, number: int, advance: Callable[[int], object]
) -> tuple[_frames.Frame | None, int, UnpackError | None]:
    """The frame of that number, how many whole frames there are, and any damage after it."""
    found, count = None, 0
    try:
        for frame in _frames.split(content):
            found = frame if frame.number == number else found
            count += 1
            advance(len(frame.data))
    except UnpackError as error:
        if found is None:
            raise
        return found, count, error
    return found, count, None


def _heading(report: dict[str, Any]) -> str:
    facts = [_terminal.size(report["frame_size"]), report["compress"]]
    facts.append("checksum" if report["checksum"] else None)
    frame = ", ".join(filter(None, facts))
    if report["frames"] == 1:
        return f"{report['file']}: {frame}"
    whole = f"{report['frames']:,} frames, {_terminal.size(report['size'])}"
    return f"{report['file']}: {whole}; frame {report['frame']}: {frame}"


def _lines(name: str, node: Node, indent: str) -> Iterator[str]:
    label = _label(node)
    # A chain of "list of list of int" takes one line.
    while "items" in node:
        node = node["items"]
        label += f" of {_label(node)}"
    size = f"  ({_terminal.size(node['nbytes'])})" if node["nbytes"] >= _NOTABLE_BYTES else ""
    yield f"{indent}{name}{label}{size}"
    for child_name, child in _children(node):
        yield from _lines(child_name, child, indent + "  ")
    if "omitted" in node:
        yield f"{indent}  and {_terminal.counted(node['omitted'], 'more type')}"


def _children(node: Node) -> Iterator[tuple[str, Node]]:
    for field in node.get("fields", ()):
        key = field["key"]
        name = _label(key) if isinstance(key, dict) else _literal(key)
        if field["count"] < node["count"] and not node.get("shared"):
            name += f" (in {field['count']:,})"
        yield f"{name}: ", field
    if "keys" in node:
        count = f"{node['values']['count']:,} {'more ' if 'fields' in node else ''}"
        yield f"{count}x {_label(node['keys'])}: ", node["values"]
    elif "values" in node:
        yield "values: ", node["values"]
    if "state" in node:
        yield "state: ", node["state"]
    if not _fits_one_line(node):
        yield from ((f"{variant['count']:,} x ", variant) for variant in node.get("variants", ()))


def _fits_one_line(node: Node) -> bool:
    variants = node.get("variants", ())
    nested = {"fields", "items", "values", "state"}
    return 0 < len(variants) <= 3 and not any(nested & variant.keys() for variant in variants)


def _label(node: Node) -> str:
    kind: str = node["type"]
    if _fits_one_line(node):
        return " | ".join(map(_label, node["variants"]))
    if "value" in node and kind != "None":
        if kind in ("bool", "int", "float"):
            return str(node["value"])
        text = _literal(node["value"])
        return {"str": text, "bytes": f"b{text}"}.get(kind, f"{kind} {text}")
    if "dtype" in node:
        shape = ", ".join(map(_extent, node["shape"]))
        library = "" if kind == "numpy.ndarray" else f"{kind} "
        kind = node["dtype"] if kind == "numpy.generic" else f"{library}{node['dtype']}[{shape}]"
    elif "length" in node:
        kind += f"[{_extent(node['length'])}]"
    notes = [
        _literal(node["start"]) if "start" in node else None,
        f"with rows of {_extent(node['rows'])}" if "rows" in node else None,
        f"from {node['device']}" if "device" in node else None,
        "shared" if "shared" in node else None,
    ]
    return " ".join([kind, *filter(None, notes)])


def _extent(extent: int | list[int]) -> str:
    return str(extent) if isinstance(extent, int) else "{}..{}".format(*extent)


def _literal(value: Any) -> str:
    if not isinstance(value, str):
        return str(value)
    return f'"{value}"' if len(value) <= _LONGEST_TEXT else f'"{value[:_LONGEST_TEXT]}"...'
