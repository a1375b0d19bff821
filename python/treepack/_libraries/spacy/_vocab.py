"""Chooses the `Vocab` for an unpacked `Doc`, and converts between hashes and strings."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Mapping
from typing import Any

import spacy.lang
from spacy.util import get_lang_class
from spacy.vocab import Vocab, create_vocab


def given_vocab(context: Any) -> Any:
    return context.get("vocab") if isinstance(context, Mapping) else None


def vocab_for(lang: str, context: Any) -> Any:
    """The caller's vocab, or else this process's blank one for the language."""
    vocab = given_vocab(context)
    if vocab is None:
        return _blank_vocab(lang)
    if not isinstance(vocab, Vocab):
        raise TypeError(f'context["vocab"] must be a Vocab, not {type(vocab).__name__}')
    if lang and vocab.lang != lang:
        raise ValueError(f'the Doc is in {lang!r}, but context["vocab"] is for {vocab.lang!r}')
    return vocab


def new_vocab(lang: str) -> Any:
    if lang == "":
        return Vocab()
    # spaCy imports a module by this name, which comes from the frame, so allow only known names.
    shipped = {module.name for module in pkgutil.iter_modules(spacy.lang.__path__) if module.ispkg}
    if lang not in shipped:
        raise ValueError(
            f'spaCy ships no language {lang!r}: pass context={{"vocab": nlp.vocab}} to unpack'
        )
    return create_vocab(lang, get_lang_class(lang).Defaults)


_blank_vocab = functools.cache(new_vocab)


def to_strings(strings: Any, keys: list[int]) -> list[str | int]:
    """Look up each hash in the string store. A hash that the store lacks stays an int."""
    try:
        return list(map(strings.__getitem__, keys))
    except KeyError:
        return [strings[key] if key in strings else key for key in keys]  # noqa: SIM401


def to_hashes(strings: Any, items: list[str | int]) -> list[int]:
    """The inverse of `to_strings`. It also adds each string to the store."""
    add = strings.add
    return [item if type(item) is int else add(item) for item in items]
