"""Every use of spaCy's private attributes. No public call gives the same result.

Each function checks that the attribute exists, and otherwise does what the public API allows.
"""

from __future__ import annotations

from typing import Any

from spacy.tokens import Doc, Span, SpanGroup

HAS_VECTOR_CACHE = all(
    hasattr(cls, name) for cls in (Doc, Span) for name in ("_vector", "_vector_norm")
)
HAS_DOC_REFERENCE = hasattr(SpanGroup, "_doc_ref")


def vector_state(doc_or_span: Any) -> dict[str, Any]:
    """The vector and its norm, each None unless it has been assigned or already computed.

    The public properties cannot tell: they compute a missing value from the tokens.
    """
    if HAS_VECTOR_CACHE:
        return {"vector": doc_or_span._vector, "vector_norm": doc_or_span._vector_norm}
    return {"vector": doc_or_span.vector, "vector_norm": doc_or_span.vector_norm}


def keep_doc_alive(group: Any, doc: Any) -> None:
    """Make a span group's weak reference to its Doc a strong one.

    Without this, the group is usable only while the caller holds the Doc, as is usual in spaCy.
    """
    if HAS_DOC_REFERENCE:
        group._doc_ref = lambda: doc
