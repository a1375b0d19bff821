"""The options of the calls that pack, and of those that unpack. `src/options.rs` reads them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, TypedDict, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


class PackOptions(TypedDict, total=False):
    checksum: bool
    compress: str | None
    stream: Any
    allow_pickle: bool


class UnpackOptions(TypedDict, total=False):
    copy: bool
    device: str
    stream: Any
    trusted: bool
    context: Any
    max_size: int | None
    allow_pickle: bool
    arrays: Literal["numpy", "torch", "jax"] | None


@functools.cache
def with_options_of(native: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Spell out a function's `**options` for `help` and `inspect`, with their defaults."""
    given = inspect.signature(native).parameters.values()

    def decorate(function: _Function) -> _Function:
        own = inspect.signature(function)
        *parameters, _ = own.parameters.values()
        parameters += [option for option in given if option.kind is option.KEYWORD_ONLY]
        vars(function)["__signature__"] = own.replace(parameters=parameters)
        return function

    return decorate
