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


def with_checksum(options: PackOptions) -> PackOptions:
    """What is stored has a checksum unless the caller says otherwise."""
    return {"checksum": True, **options}


@functools.cache
def with_options_of(
    native: Callable[..., Any], **defaults: object
) -> Callable[[_Function], _Function]:
    """Spell out a function's `**options` for `help` and `inspect`, with their defaults."""
    given = [
        option.replace(default=defaults.get(name, option.default))
        for name, option in inspect.signature(native).parameters.items()
    ]

    def decorate(function: _Function) -> _Function:
        own = inspect.signature(function)
        *parameters, _ = own.parameters.values()
        parameters += [option for option in given if option.kind is option.KEYWORD_ONLY]
        vars(function)["__signature__"] = own.replace(parameters=parameters)
        return function

    return decorate
