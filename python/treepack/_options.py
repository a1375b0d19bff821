"""The types and the checks of options. `src/options.rs` parses those of `pack` and `unpack`."""

from __future__ import annotations

import ast
import functools
import inspect
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Literal, TypedDict, TypeVar

# What a call that unpacks returns: the `type` that it was given, or else anything.
if TYPE_CHECKING:
    import typing_extensions
    from typing_extensions import TypeForm

    Tree = typing_extensions.TypeVar("Tree", default=Any)
else:
    Tree = TypeVar("Tree")

_Function = TypeVar("_Function", bound=Callable[..., Any])


class PackOptions(TypedDict, total=False):
    checksum: bool
    compress: str | None
    stream: Any
    allow_pickle: bool


class UnpackOptions(TypedDict, Generic[Tree], total=False):
    # With `| None`, mypy would not read a union as a type.
    type: TypeForm[Tree]
    copy: bool
    device: str
    stream: Any
    trusted: bool
    context: Any
    max_size: int | None
    allow_pickle: bool
    arrays: Literal["numpy", "torch", "jax"] | None
    non_blocking: bool


def with_checksum(options: PackOptions) -> PackOptions:
    """`options`, with `checksum` on by default, as it is for frames that are stored."""
    return {"checksum": True, **options}


def with_options_of(
    native: Callable[..., Any], **defaults: object
) -> Callable[[_Function], _Function]:
    """A decorator that makes `help` and `inspect` show `**options` as the keywords of `native`.

    `defaults` gives the defaults that differ from those of `native`.
    """
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in (_keyword_defaults(native) | defaults).items()
    ]

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        *named, _ = signature.parameters.values()
        vars(function)["__signature__"] = signature.replace(parameters=named + options)
        return function

    return decorate


@functools.cache
def _keyword_defaults(native: Any) -> dict[str, object]:
    """The keyword-only parameters of a native function, with their defaults.

    `inspect.signature` would first compile a tokenizer, which takes a third of treepack's import.
    """
    definition: Any = ast.parse(f"def call{native.__text_signature__}: ...").body[0]
    pairs = zip(definition.args.kwonlyargs, definition.args.kw_defaults, strict=True)
    return {keyword.arg: ast.literal_eval(default) for keyword, default in pairs}


def checked_integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    """The value of the argument `name`, or an error that names it."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if number < least or (most is not None and number > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {bounds}, not {number}")
    return number
