"""Rendering the nodes of `_summary` as an indented tree of text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from treepack.cli import _terminal
from treepack.cli._summary import Node

_LONGEST_TEXT = 60
# A node's size is shown only from this many bytes.
_NOTABLE_BYTES = 1000
# A mix of up to this many simple types is shown on one line, as in "int | None".
_SHORT_UNION = 3


def lines(node: Node, name: str = "", indent: str = "") -> Iterator[str]:
    size = f"  ({_terminal.size(node['nbytes'])})" if node["nbytes"] >= _NOTABLE_BYTES else ""
    label = _label(node)
    # A chain such as "list of list of int" takes one line.
    while "items" in node:
        node = node["items"]
        label += f" of {_label(node)}"
    yield f"{indent}{name}{label}{size}"
    if not (_is_short_union(node) or _is_literal(node)):
        for child_name, child in _children(node):
            yield from lines(child, child_name, indent + "  ")
    if "omitted" in node:
        yield f"{indent}  and {_terminal.counted(node['omitted'], 'more type')}"


def _children(node: Node) -> Iterator[tuple[str, Node]]:
    for field in node.get("fields", ()):
        key = field["key"]
        name = _label(key) if isinstance(key, dict) else _literal(key)
        if field["count"] < node["count"] and "shared" not in node:
            name += f" (in {field['count']:,})"
        yield f"{name}: ", field
    if "keys" in node:
        count = f"{node['values']['count']:,} {'more ' if 'fields' in node else ''}"
        yield f"{count}x {_label(node['keys'])}: ", node["values"]
    elif "values" in node:
        yield "values: ", node["values"]
    if "state" in node:
        yield "state: ", node["state"]
    for variant in node.get("variants", ()):
        yield f"{variant['count']:,} x ", variant


def _is_short_union(node: Node) -> bool:
    variants = node.get("variants", ())
    nested = {"fields", "items", "values", "state"}
    return 0 < len(variants) <= _SHORT_UNION and not any(nested & v.keys() for v in variants)


def _is_literal(node: Node) -> bool:
    """Whether `node` is a short list or tuple of known values, which is shown as in `[1, 2]`."""
    is_listed = node["type"] in ("list", "tuple") and "fields" in node
    return is_listed and all("value" in field for field in node["fields"])


def _label(node: Node) -> str:
    if _is_short_union(node):
        return " | ".join(map(_type, node["variants"]))
    if _is_literal(node):
        values = ", ".join(map(_label, node["fields"]))
        return f"[{values}]" if node["type"] == "list" else f"({values})"
    kind = node["type"]
    if "start" in node:
        return f"{_type(node)} {_literal(node['start'], kind)}"
    if "value" not in node:
        return _type(node)
    text = _literal(node["value"], kind)
    return text if kind in ("None", "bool", "int", "float", "str", "bytes") else f"{kind} {text}"


def _type(node: Node) -> str:
    kind: str = node["type"]
    if "dtype" in node:
        shape = ", ".join(map(_extent, node["shape"]))
        library = "" if kind == "numpy.ndarray" else f"{kind} "
        kind = node["dtype"] if kind == "numpy.generic" else f"{library}{node['dtype']}[{shape}]"
    elif "length" in node:
        kind += f"[{_extent(node['length'])}]"
    notes = [
        f"with rows of {_extent(node['rows'])}" if "rows" in node else None,
        f"from {node['device']}" if "device" in node else None,
        "shared" if "shared" in node else None,
    ]
    return " ".join([kind, *filter(None, notes)])


def _extent(extent: int | list[int]) -> str:
    return str(extent) if isinstance(extent, int) else "{}..{}".format(*extent)


def _literal(value: Any, kind: str | None = None) -> str:
    if not isinstance(value, str) or kind == "float":
        return str(value)
    # Keys, which have no `kind`, are not shortened: two may differ only in their last characters.
    shown = value if kind is None else value[:_LONGEST_TEXT]
    text = shown.replace("\\", "\\\\").replace('"', '\\"')
    if kind in ("bytes", "bytearray"):
        text = f'b"{text.encode("ascii", "backslashreplace").decode()}"'
    else:
        text = f'"{text}"'
    return text if shown == value else f"{text}..."
