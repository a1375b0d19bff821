"""A frame's types, shapes and sizes, as the nodes that docs/cli.md describes.

A node stands for any number of values, given as spans of columns. It is made from what the columns
say about themselves, so the cost does not grow with the data, and no class is needed.
"""

from __future__ import annotations

import codecs
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from treepack import _native
from treepack._types.kind import CONTAINER, DATACLASS, ENUM, NAMED_TUPLE, REGISTERED, VALUE
from treepack.errors import UnpackError

Node = dict[str, Any]
# A column's position, and the start and the end of a run of its items.
Span = tuple[int, int, int]

_VALUES_WITH_ARRAYS = {"numpy.MaskedArray", "numpy.strings", "numpy.fields"}
# A list up to this long is more likely a few different things than many of one.
_SHORT_LIST = 8


class _Part(NamedTuple):
    """Some values that lie together in one column."""

    span: Span
    facts: dict[str, Any]
    # References and codes can make this more than the span holds.
    uses: int
    shared: bool


def summarise(frame: _native.Frame, *, limit: int, depth: int) -> Node:
    """The root's node, with at most `limit` fields in a node and `depth` levels below it."""
    outline = _native.Outline(frame)
    return _Summary(outline, limit).node([outline.root], depth)


class _Summary:
    def __init__(self, outline: _native.Outline, limit: int) -> None:
        self._outline = outline
        self._limit = limit
        self._shown: set[Span] = set()

    def node(self, spans: list[Span], depth: int) -> Node:
        kinds = defaultdict(list)
        for part in self._parts(spans):
            facts = part.facts
            style = facts.get("dtype"), facts.get("device"), len(facts.get("shape", ()))
            kinds[facts["type"], facts.get("flavor"), style].append(part)
        groups = sorted(kinds.values(), key=_count, reverse=True)
        if len(groups) == 1:
            return self._of_one_type(groups[0], depth)
        node = {"type": "mixed", "count": sum(map(_count, groups))}
        node["nbytes"] = self._outline.nbytes(spans)
        node["variants"] = [self._of_one_type(parts, depth) for parts in groups[: self._limit]]
        if len(groups) > self._limit:
            node["omitted"] = len(groups) - self._limit
        return node

    def _parts(self, spans: Iterable[Span]) -> Iterator[_Part]:
        """The values of `spans`, past the columns that only say where values are."""
        pending = list(spans)[::-1]
        targets: Counter[Span] = Counter()
        while pending:
            span = pending.pop()
            if span[1] == span[2]:
                continue
            facts = self._outline.describe(span)
            if "type" in facts:
                yield _Part(span, facts, span[2] - span[1], shared=False)
            pending += reversed(facts.get("variants", ()))
            targets.update(facts.get("targets"))
            for word, uses in facts.get("words", {}).items():
                yield _Part(word, self._outline.describe(word), uses, shared=False)
        for span, uses in targets.items():
            yield _Part(span, self._outline.describe(span), uses, shared=True)

    def _of_one_type(self, parts: list[_Part], depth: int) -> Node:
        first = parts[0].facts
        node: Node = {"type": first["type"], "count": _count(parts)}
        # An array that is met again is stored, and counted, where it was first met.
        stored = [part.span for part in parts if not (part.shared and "dtype" in first)]
        node["nbytes"] = self._outline.nbytes(stored)
        if all(map(self._is_met_again, parts)):
            node["shared"] = True
        if "length" in first and node["type"] != "int":
            node["length"] = _extent(part.facts["length"] for part in parts)
        if "dtype" in first:
            axes = zip(*(part.facts["shape"] for part in parts), strict=True)
            node |= {"dtype": first["dtype"], "shape": [_extent(axis) for axis in axes]}
            node |= {"device": first["device"]} if first["device"] else {}
        elif "flavor" in first:
            node = self._custom(parts, node, depth)
        elif "value" in first and node["count"] == 1:
            node |= _value(first)
        elif depth and node["type"] == "dict":
            node |= self._entries(parts, depth - 1)
        elif depth and node["type"] in ("list", "tuple", "set", "frozenset"):
            node |= self._items(parts, depth - 1)
        return node

    def _is_met_again(self, part: _Part) -> bool:
        """Objects that may be shared are reached by reference even when they are met once."""
        return part.shared and ("dtype" in part.facts or part.uses > 1 or part.span in self._shown)

    def _custom(self, parts: list[_Part], node: Node, depth: int) -> Node:
        name, flavor = node["type"], parts[0].facts["flavor"]
        fresh = [part for part in parts if not (part.shared and part.span in self._shown)]
        self._shown.update(part.span for part in parts if part.shared)
        states = [part.facts["state"] for part in fresh]
        if not states or not depth or (flavor == VALUE and name not in _VALUES_WITH_ARRAYS):
            return node
        if (flavor, name) == (CONTAINER, "Ragged"):
            offsets = [part.span for part in self._parts(part.facts["extra"] for part in fresh)]
            rows, lengths = self._outline.ragged(offsets)
            node |= {"length": _extent([rows])} | ({"rows": _extent([lengths])} if rows[1] else {})
            return node | {"values": self.node(states, depth - 1)}
        if flavor in (VALUE, REGISTERED):
            return node | {"state": self.node(states, depth - 1)}
        # The content stands in for the object, so it is not a level down. Only damage puts another
        # custom type there.
        nested = any("flavor" in part.facts for part in self._parts(states))
        content = self.node(states, depth - nested)
        if flavor == ENUM:
            return node | ({"value": content["value"]} if "value" in content else {})
        if flavor in (DATACLASS, NAMED_TUPLE):
            content.pop("length", None)
        return node | content | node

    def _items(self, parts: list[_Part], depth: int) -> Node:
        rows = [part.facts.get("fields") for part in parts]
        by_position = all(rows) and len({len(row) for row in rows if row}) == 1
        spans = [span for part in parts for span in part.facts.get("fields", ())]
        spans += [part.facts["items"] for part in parts if "items" in part.facts]
        length = parts[0].facts["length"][1]
        is_ordered = parts[0].facts["type"] in ("list", "tuple")
        if is_ordered and _count(parts) == 1 and 0 < length <= min(_SHORT_LIST, self._limit):
            return self._fields(enumerate([item] for item in _each(spans)), depth)
        if by_position and length <= self._limit:
            return self._fields(enumerate(spans[at::length] for at in range(length)), depth)
        return {"items": self.node(spans, depth)} if _size(spans) else {}

    def _entries(self, parts: list[_Part], depth: int) -> Node:
        """The entries of some dicts: those that can be named, and then the rest together."""
        named: dict[str, tuple[Any, list[Span]]] = {}
        keys: list[Span] = []
        values: list[Span] = []
        for part in parts:
            pairs = part.facts.get("record", [])
            if "map" in part.facts:
                (key_column, start, end), (value_column, *_) = part.facts["map"]
                split = start + self._named_keys(part.facts["map"][0]) * (_count(parts) == 1)
                pairs = [
                    ((key_column, at, at + 1), (value_column, at, at + 1))
                    for at in range(start, split)
                ]
                keys.append((key_column, split, end))
                values.append((value_column, split, end))
            for key_span, value_span in pairs:
                key = self._key(key_span, depth)
                # Keys that cannot be shown in full may look alike, and still differ.
                identity = repr(key_span if isinstance(key, dict) else key)
                if identity in named or len(named) < self._limit:
                    named.setdefault(identity, (key, []))[1].append(value_span)
                else:
                    keys.append(key_span)
                    values.append(value_span)
        node = self._fields(named.values(), depth) if named else {}
        if _size(values):
            node |= {"keys": self.node(keys, 0), "values": self.node(values, depth)}
        return node

    def _named_keys(self, keys: Span) -> int:
        """How many of one dict's keys to show. The first few of many numbers would say nothing."""
        if _size([keys]) <= self._limit:
            return _size([keys])
        return self._limit if all(p.facts["type"] == "str" for p in self._parts([keys])) else 0

    def _key(self, span: Span, depth: int) -> Any:
        """The key itself if JSON can hold it, or else its node."""
        node = self.node([span], min(depth, 1))
        if node["type"] in ("None", "bool", "int", "str") and "value" in node:
            return node["value"]
        return node

    def _fields(self, fields: Iterable[tuple[Any, list[Span]]], depth: int) -> Node:
        return {"fields": [{"key": key} | self.node(spans, depth) for key, spans in fields]}


def _value(facts: dict[str, Any]) -> Node:
    value = facts["value"]
    if isinstance(value, float) and not math.isfinite(value):
        return {"value": repr(value)}
    if not isinstance(value, bytes):
        return {"value": value}
    is_whole = facts["whole"]
    if facts["type"] == "int":
        return {"value": int.from_bytes(value, "little", signed=True)} if is_whole else {}
    try:
        encoding = "utf-8" if facts["type"] == "str" else "latin-1"
        # The start of a string may end inside a character.
        text = codecs.getincrementaldecoder(encoding)("surrogatepass").decode(value, is_whole)
    except UnicodeDecodeError:
        raise UnpackError("the frame is damaged: a string is not UTF-8") from None
    return {"value" if is_whole else "start": text}


def _extent(ranges: Iterable[tuple[int, int]]) -> int | list[int]:
    """One number if all agree, or else the least and the greatest."""
    lows, highs = zip(*ranges, strict=True)
    low, high = min(lows), max(highs)
    return low if low == high else [low, high]


def _count(parts: list[_Part]) -> int:
    return sum(part.uses for part in parts)


def _size(spans: list[Span]) -> int:
    return sum(end - start for _, start, end in spans)


def _each(spans: list[Span]) -> Iterator[Span]:
    return ((column, at, at + 1) for column, start, end in spans for at in range(start, end))
