"""spaCy's `Doc`, `Span`, `SpanGroup`, `Token` and `Vectors`."""

from spacy.tokens import Doc, Span, SpanGroup, Token
from spacy.vectors import Vectors

from treepack._libraries.spacy import _doc, _parts, _vectors
from treepack._types.kind import Kind, ReadOptions, adapter_kind, with_join_argument

KINDS: dict[type, Kind] = {
    Doc: adapter_kind("spacy.Doc", _doc.encode, _doc.decode, shared=True),
    Token: adapter_kind("spacy.Token", _parts.encode_token, _parts.decode_token),
    Span: adapter_kind("spacy.Span", _parts.encode_span, _parts.decode_span),
    SpanGroup: adapter_kind("spacy.SpanGroup", _parts.encode_group, _parts.decode_group),
    _parts.OwnPart: adapter_kind("spacy.OwnPart", _parts.OwnPart.encode, _parts.OwnPart),
    Vectors: adapter_kind("spacy.Vectors", _vectors.encode, _vectors.decode, shared=True),
}


def kind_for_read(kind: Kind, options: ReadOptions) -> Kind | None:
    """The `context` of a read gives the `Vocab` on which a `Doc` is rebuilt."""
    return with_join_argument(kind, options.context) if kind is KINDS[Doc] else None
