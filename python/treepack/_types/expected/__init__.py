"""Compiles the annotation that `type=` gives into the tables that the native decoder checks by."""

from __future__ import annotations

import functools
from typing import Any

from treepack._native import Expected
from treepack._types import registry
from treepack._types.expected.compiler import Compiler


def compile_type(annotation: Any) -> Expected:
    """Raises `TypeError` for an annotation that cannot be checked."""
    try:
        hash(annotation)
    except TypeError:
        # `Annotated` may hold notes for other libraries, such as a dict.
        return _compile.__wrapped__(annotation)
    return _compile(annotation)


@functools.lru_cache(maxsize=4096, typed=True)
def _compile(annotation: Any) -> Expected:
    try:
        return Compiler().compile(annotation)
    except RecursionError:
        raise TypeError("the type expands without end, or is nested too deep") from None


# A union chooses its class by the registered names too.
registry.on_register.append(_compile.cache_clear)
