"""Tokens, spans and span groups: positions in a `Doc`, which is stored once beside them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from spacy.tokens import Doc, Span, SpanGroup, Token

from treepack._libraries.spacy._vocab import intern, spell

State = dict[str, Any]


def encode_token(token: Any) -> State:
    return {"doc": token.doc, "i": token.i}


def decode_token(state: State) -> Any:
    doc, index = _doc_of(state), state["i"]
    if not 0 <= index < len(doc):
        raise IndexError(f"token {index} is outside a Doc of {len(doc)} tokens")
    return doc[index]


def encode_span(span: Any) -> State:
    return {
        "doc": span.doc,
        "span": _position(span),
        "vector": span._vector,
        "vector_norm": span._vector_norm,
    }


def decode_span(state: State) -> Any:
    span = _span_at(_doc_of(state), state["span"])
    span._vector, span._vector_norm = state["vector"], state["vector_norm"]
    return span


def encode_group(group: Any) -> State:
    return {"doc": group.doc, **group_contents(group)}


def decode_group(state: State) -> Any:
    doc = _doc_of(state)
    group = group_in(doc, state)
    # A group refers to its Doc weakly, and nothing else in the tree need hold this one.
    group._doc_ref = lambda: doc
    return group


def group_contents(group: Any) -> State:
    return {"name": group.name, "attrs": group.attrs, "spans": list(map(_position, group))}


def group_in(doc: Any, contents: State) -> Any:
    spans = [_span_at(doc, position) for position in contents["spans"]]
    return SpanGroup(doc, name=contents["name"], attrs=contents["attrs"], spans=spans)


def _position(span: Any) -> tuple[Any, ...]:
    doc = span.doc
    if not span.start <= span.end <= len(doc):
        raise ValueError(
            f"the span {span.start}:{span.end} is outside its Doc of {len(doc)} tokens: "
            "make it again after retokenizing"
        )
    names = spell(doc.vocab.strings, [span.label, span.kb_id, span.id])
    return span.start, span.end, span.start_char, span.end_char, *names


def _span_at(doc: Any, position: tuple[Any, ...]) -> Any:
    start, end, start_char, end_char, *names = position
    span = Span(doc, start, end)
    span.start_char, span.end_char = start_char, end_char
    span.label, span.kb_id, span.id = intern(doc.vocab.strings, names)
    return span


def _doc_of(state: State) -> Any:
    doc = state["doc"]
    if not isinstance(doc, Doc):
        raise TypeError(f"expected a Doc, not {type(doc).__name__}")
    return doc


class OwnPart:
    """Stands for a `Doc` or a part of it in that Doc's own data, where it would be a cycle."""

    __slots__ = ("kind", "state")

    def __init__(self, stored: tuple[str, State]) -> None:
        self.kind, self.state = stored

    def encode(self) -> tuple[str, State]:
        return self.kind, self.state


_ENCODERS = {Token: encode_token, Span: encode_span, SpanGroup: encode_group}
_DECODERS: dict[str, Callable[[State], Any]] = {
    "Doc": _doc_of,
    "Token": decode_token,
    "Span": decode_span,
    "SpanGroup": lambda state: group_in(state["doc"], state),
}


def detach(tree: Any, doc: Any) -> Any:
    """`tree` with an `OwnPart` in place of `doc` and of each of its parts."""

    def replace(leaf: Any) -> Any:
        if leaf is doc:
            return OwnPart(("Doc", {}))
        if type(leaf) not in _ENCODERS or leaf.doc is not doc:
            return leaf
        state = _ENCODERS[type(leaf)](leaf)
        del state["doc"]
        return OwnPart((type(leaf).__name__, detach(state, doc)))

    return _map_leaves(tree, replace, {})


def attach(tree: Any, doc: Any) -> Any:
    """The inverse of `detach`."""

    def replace(leaf: Any) -> Any:
        if type(leaf) is not OwnPart:
            return leaf
        return _DECODERS[leaf.kind]({**attach(leaf.state, doc), "doc": doc})

    return _map_leaves(tree, replace, {})


_SCALARS = frozenset({str, int, float, bool, type(None)})
_COLLECTIONS = frozenset({list, tuple, set, frozenset, dict})


def _map_leaves(tree: Any, replace: Callable[[Any], Any], done: dict[int, Any]) -> Any:
    """`done` holds each container's result, so that one met often is walked once."""
    kind = type(tree)
    if kind not in _COLLECTIONS:
        return tree if kind in _SCALARS else replace(tree)
    if kind is not dict and _SCALARS.issuperset(map(type, tree)):
        return tree
    if id(tree) not in done:
        # A container met again from inside itself is left for the codec to refuse as a cycle.
        done[id(tree)] = tree
        mapped = [_map_leaves(item, replace, done) for item in tree]
        if kind is dict:
            values = [_map_leaves(value, replace, done) for value in tree.values()]
            mapped = list(zip(mapped, values, strict=True))
        done[id(tree)] = kind(mapped)
    return done[id(tree)]
