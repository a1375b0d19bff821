"""spaCy's `Doc`, `Span`, `SpanGroup`, `Token` and `Vectors`. Loaded when one is first met."""

from spacy.tokens import Doc, Span, SpanGroup, Token
from spacy.vectors import Vectors

from treepack._libraries.spacy import _doc, _parts, _vectors
from treepack.registry import register

__all__: list[str] = []

register(Doc, name="spacy.Doc", encode=_doc.encode, decode=_doc.decode, context=True, shared=True)
register(Token, name="spacy.Token", encode=_parts.encode_token, decode=_parts.decode_token)
register(Span, name="spacy.Span", encode=_parts.encode_span, decode=_parts.decode_span)
register(SpanGroup, name="spacy.SpanGroup", encode=_parts.encode_group, decode=_parts.decode_group)
register(_parts.OwnPart, name="spacy.OwnPart", encode=_parts.OwnPart.encode, decode=_parts.OwnPart)
register(Vectors, name="spacy.Vectors", encode=_vectors.encode, decode=_vectors.decode, shared=True)
