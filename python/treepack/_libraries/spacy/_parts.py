"""Tokens, spans and span groups. Each is stored as its `Doc` and its position in that Doc."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from spacy.tokens import Doc, Span, SpanGroup, Token

from treepack._libraries.spacy import private
from treepack._libraries.spacy._vocab import to_hashes, to_strings

State = dict[str, Any]


def encode_token(token: Any) -> State:
    return {"doc": token.doc, "i": token.i}


def decode_token(state: State) -> Any:
    doc, index = _doc_of(state), state["i"]
    if not 0 <= index < len(doc):
        raise IndexError(f"token {index} is outside a Doc of {len(doc)} tokens")
    return doc[index]


def encode_span(span: Any) -> State:
    return {"doc": span.doc, "span": _position(span), **private.vector_state(span)}


def decode_span(state: State) -> Any:
    vector, norm = state["vector"], state["vector_norm"]
    return _span_at(_doc_of(state), state["span"], vector=vector, vector_norm=norm)


def encode_group(group: Any) -> State:
    return {"doc": group.doc, **group_contents(group)}


def decode_group(state: State) -> Any:
    doc = _doc_of(state)
    group = build_group(doc, state)
    # The group may be the only thing in the tree that refers to this Doc.
    private.keep_doc_alive(group, doc)
    return group


def group_contents(group: Any) -> State:
    return {"name": group.name, "attrs": group.attrs, "spans": list(map(_position, group))}


def build_group(doc: Any, contents: State) -> Any:
    spans = [_span_at(doc, position) for position in contents["spans"]]
    return SpanGroup(doc, name=contents["name"], attrs=contents["attrs"], spans=spans)


def _position(span: Any) -> tuple[Any, ...]:
    doc = span.doc
    if not span.start <= span.end <= len(doc):
        raise ValueError(
            f"the span {span.start}:{span.end} is outside its Doc of {len(doc)} tokens: "
            "make it again after retokenizing"
        )
    names = to_strings(doc.vocab.strings, [span.label, span.kb_id, span.id])
    return span.start, span.end, span.start_char, span.end_char, *names


def _span_at(doc: Any, position: tuple[Any, ...], **options: Any) -> Any:
    start, end, start_char, end_char, *names = position
    span = Span(doc, start, end, **options)
    span.start_char, span.end_char = start_char, end_char
    span.label, span.kb_id, span.id = to_hashes(doc.vocab.strings, names)
    return span


def _doc_of(state: State) -> Any:
    doc = state["doc"]
    if not isinstance(doc, Doc):
        raise TypeError(f"expected a Doc, not {type(doc).__name__}")
    return doc


class OwnPart:
    """A placeholder for a `Doc`, or a token, span or group of it, inside that same Doc's data.

    Storing the object itself there would make a cycle.
    """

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
    "SpanGroup": lambda state: build_group(state["doc"], state),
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


def _map_leaves(tree: Any, replace: Callable[[Any], Any], memo: dict[int, Any]) -> Any:
    """Apply `replace` to each leaf. `memo` has each container's result, so none is walked twice."""
    cls = type(tree)
    if cls not in _COLLECTIONS:
        return tree if cls in _SCALARS else replace(tree)
    if cls is not dict and _SCALARS.issuperset(map(type, tree)):
        return tree
    if id(tree) not in memo:
        # A container that contains itself maps to itself, and the codec then refuses the cycle.
        memo[id(tree)] = tree
        mapped = [_map_leaves(item, replace, memo) for item in tree]
        if cls is dict:
            values = [_map_leaves(value, replace, memo) for value in tree.values()]
            mapped = list(zip(mapped, values, strict=True))
        memo[id(tree)] = cls(mapped)
    return memo[id(tree)]
