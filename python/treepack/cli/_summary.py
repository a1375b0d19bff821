"""A frame's types, shapes and sizes, as the nodes that docs/cli.md describes.

One node summarises any number of values, which are given as spans of columns. It is built from the
columns' metadata, so no array data is read and no class is needed.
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
# A range of items in one column: the column's position in the frame, the start and the end.
Span = tuple[int, int, int]

# Built-in types whose state is shown, because it holds arrays.
_VALUES_WITH_ARRAYS = {"numpy.MaskedArray", "numpy.strings", "numpy.fields"}
# A list up to this length is shown item by item, since its items probably have different roles.
_SHORT_LIST = 8


class _Segment(NamedTuple):
    """Consecutive values of one type in one column."""

    span: Span
    # What `Outline.describe` returns for the span.
    info: dict[str, Any]
    # How many values of the tree this stands for. It can exceed the span's length, since a value
    # that is referenced or deduplicated is stored only once.
    uses: int
    # Whether it was reached through a reference.
    shared: bool
    # The bytes of the other scalars that `Outline.flatten` merged into this one.
    merged_bytes: int = 0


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
        by_type = defaultdict(list)
        for segment in self._segments(spans):
            info = segment.info
            style = info.get("dtype"), info.get("device"), len(info.get("shape", ()))
            by_type[info["type"], info.get("flavor"), style].append(segment)
        groups = sorted(by_type.values(), key=_count, reverse=True)
        if len(groups) == 1:
            return self._of_one_type(groups[0], depth)
        node = {"type": "mixed", "count": sum(map(_count, groups))}
        node["nbytes"] = self._outline.nbytes(spans)
        node["variants"] = [
            self._of_one_type(segments, depth) for segments in groups[: self._limit]
        ]
        if len(groups) > self._limit:
            node["omitted"] = len(groups) - self._limit
        return node

    def _segments(self, spans: Iterable[Span]) -> Iterator[_Segment]:
        """The values of `spans`, found by following rows, mixed columns, references and codes."""
        pending = self._outline.flatten(list(spans))[::-1]
        targets: Counter[Span] = Counter()
        while pending:
            span, merged, merged_bytes = pending.pop()
            info = self._outline.describe(span)
            if "type" in info:
                yield _Segment(span, info, span[2] - span[1] + merged, False, merged_bytes)
            elif "variants" in info:
                pending += reversed(self._outline.flatten(info["variants"]))
            elif "targets" in info:
                targets.update(info["targets"])
            for word, uses in info.get("words", {}).items():
                yield _Segment(word, self._outline.describe(word), uses, shared=False)
        for span, uses in targets.items():
            yield _Segment(span, self._outline.describe(span), uses, shared=True)

    def _of_one_type(self, segments: list[_Segment], depth: int) -> Node:
        first = segments[0].info
        node: Node = {"type": first["type"], "count": _count(segments)}
        # An array that appears twice is stored at its first appearance, so count it only there.
        stored = [segment.span for segment in segments if not (segment.shared and "dtype" in first)]
        node["nbytes"] = self._outline.nbytes(stored)
        node["nbytes"] += sum(segment.merged_bytes for segment in segments)
        if all(map(self._is_repeated, segments)):
            node["shared"] = True
        if "length" in first and node["type"] != "int":
            node["length"] = _extent(segment.info["length"] for segment in segments)
        if "dtype" in first:
            axes = zip(*(segment.info["shape"] for segment in segments), strict=True)
            node |= {"dtype": first["dtype"], "shape": [_extent(axis) for axis in axes]}
            node |= {"device": first["device"]} if first["device"] else {}
        elif "flavor" in first:
            node = self._custom(segments, node, depth)
        elif "value" in first and node["count"] == 1:
            node |= _value(first)
        elif depth and node["type"] == "dict":
            node |= self._entries(segments, depth - 1)
        elif depth and node["type"] in ("list", "tuple", "set", "frozenset"):
            node |= self._items(segments, depth - 1)
        return node

    def _is_repeated(self, segment: _Segment) -> bool:
        """Whether the value appears in the tree more than once.

        A reference proves that only for an array. Other shareable objects are always stored behind
        a reference, even if they appear once.
        """
        return segment.shared and (
            "dtype" in segment.info or segment.uses > 1 or segment.span in self._shown
        )

    def _custom(self, segments: list[_Segment], node: Node, depth: int) -> Node:
        name, flavor = node["type"], segments[0].info["flavor"]
        unseen = [
            segment for segment in segments if not (segment.shared and segment.span in self._shown)
        ]
        self._shown.update(segment.span for segment in segments if segment.shared)
        states = [segment.info["state"] for segment in unseen]
        if not states or not depth or (flavor == VALUE and name not in _VALUES_WITH_ARRAYS):
            return node
        if (flavor, name) == (CONTAINER, "Ragged"):
            offsets = [
                segment.span
                for segment in self._segments(segment.info["extra"] for segment in unseen)
            ]
            rows, lengths = self._outline.ragged(offsets)
            node |= {"length": _extent([rows])} | ({"rows": _extent([lengths])} if rows[1] else {})
            return node | {"values": self.node(states, depth - 1)}
        if flavor in (VALUE, REGISTERED):
            return node | {"state": self.node(states, depth - 1)}
        # The state is shown in place of the object, so it uses up no depth. A damaged frame could
        # nest custom types here without end, so such a state does use up a level.
        nested = any("flavor" in segment.info for segment in self._segments(states))
        content = self.node(states, depth - nested)
        if flavor == ENUM:
            return node | ({"value": content["value"]} if "value" in content else {})
        if flavor in (DATACLASS, NAMED_TUPLE):
            content.pop("length", None)
        return node | content | node

    def _items(self, segments: list[_Segment], depth: int) -> Node:
        rows = [segment.info.get("fields") for segment in segments]
        by_position = all(rows) and len({len(row) for row in rows if row}) == 1
        spans = [span for segment in segments for span in segment.info.get("fields", ())]
        spans += [segment.info["items"] for segment in segments if "items" in segment.info]
        length = segments[0].info["length"][1]
        is_ordered = segments[0].info["type"] in ("list", "tuple")
        if is_ordered and _count(segments) == 1 and 0 < length <= min(_SHORT_LIST, self._limit):
            return self._fields(enumerate([item] for item in _single_items(spans)), depth)
        if by_position and length <= self._limit:
            return self._fields(enumerate(spans[index::length] for index in range(length)), depth)
        return {"items": self.node(spans, depth)} if _size(spans) else {}

    def _entries(self, segments: list[_Segment], depth: int) -> Node:
        """Summarise the entries of dicts: up to `limit` keys one by one, and the rest together."""
        named: dict[str, tuple[Any, list[Span]]] = {}
        keys: list[Span] = []
        values: list[Span] = []
        is_one_dict = _count(segments) == 1
        for segment in segments:
            pairs = segment.info.get("record", [])
            if is_one_dict and not self._count_keys_to_show([key for key, _ in pairs]):
                keys += (key for key, _ in pairs)
                values += (value for _, value in pairs)
                pairs = []
            if "map" in segment.info:
                (key_column, start, end), (value_column, *_) = segment.info["map"]
                split = start
                if is_one_dict:
                    split += self._count_keys_to_show([(key_column, start, end)])
                pairs = [
                    ((key_column, index, index + 1), (value_column, index, index + 1))
                    for index in range(start, split)
                ]
                keys.append((key_column, split, end))
                values.append((value_column, split, end))
            for key_span, value_span in pairs:
                key = self._key(key_span, depth)
                # Different keys can have the same summary, so identify those by their location.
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

    def _count_keys_to_show(self, keys: list[Span]) -> int:
        """How many of a dict's keys to list. Of many keys, a sample is useful only for strings."""
        if _size(keys) <= self._limit:
            return _size(keys)
        are_strings = all(segment.info["type"] == "str" for segment in self._segments(keys))
        return self._limit if are_strings else 0

    def _key(self, span: Span, depth: int) -> Any:
        """The key itself if JSON can hold it, or else its node."""
        node = self.node([span], min(depth, 1))
        if node["type"] in ("None", "bool", "int", "str") and "value" in node:
            return node["value"]
        return node

    def _fields(self, fields: Iterable[tuple[Any, list[Span]]], depth: int) -> Node:
        return {"fields": [{"key": key} | self.node(spans, depth) for key, spans in fields]}


def _value(info: dict[str, Any]) -> Node:
    value = info["value"]
    if isinstance(value, float) and not math.isfinite(value):
        return {"value": repr(value)}
    if not isinstance(value, bytes):
        return {"value": value}
    is_whole = info["whole"]
    if info["type"] == "int":
        return {"value": int.from_bytes(value, "little", signed=True)} if is_whole else {}
    try:
        encoding = "utf-8" if info["type"] == "str" else "latin-1"
        # A long string is truncated, perhaps in the middle of a UTF-8 sequence.
        text = codecs.getincrementaldecoder(encoding)("surrogatepass").decode(value, is_whole)
    except UnicodeDecodeError:
        raise UnpackError("the frame is damaged: a string is not UTF-8") from None
    return {"value" if is_whole else "start": text}


def _extent(ranges: Iterable[tuple[int, int]]) -> int | list[int]:
    """Merge `(min, max)` pairs into `[min, max]`, or into one number if the two are equal."""
    lows, highs = zip(*ranges, strict=True)
    low, high = min(lows), max(highs)
    return low if low == high else [low, high]


def _count(segments: list[_Segment]) -> int:
    return sum(segment.uses for segment in segments)


def _size(spans: list[Span]) -> int:
    return sum(end - start for _, start, end in spans)


def _single_items(spans: list[Span]) -> Iterator[Span]:
    return (
        (column, index, index + 1) for column, start, end in spans for index in range(start, end)
    )
