"""What the native core calls to take an object apart, and to put it together again."""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

from treepack.errors import UnpackError

# The flavors of docs/format.md.
VALUE, CONTAINER, REGISTERED, DATACLASS, NAMED_TUPLE, ENUM = range(6)
# Never stored: `encode` describes an array's memory, or gives an object to pack instead.
ARRAY, REPLACE = 6, 7


class Encoder(NamedTuple):
    """`encode(obj)` gives the state: for a container, the pair of its content and extra."""

    flavor: int
    name: str
    encode: Callable[[Any], Any]
    shared: bool = False
    # The bytes that rebuilding takes beyond the state, given what `encode` returned. Writer and
    # reader both count it, so raising one could lock out frames that are already stored.
    cost: Callable[[Any], int] | None = None


class Decoder(NamedTuple):
    """`decode(state)`, or `decode(content, extra)` for a container, gives the object."""

    decode: Callable[..., Any]
    shared: bool = False
    cost: Callable[[Any], int] | None = None


class BuiltIn(NamedTuple):
    """A type that the format itself names."""

    flavor: int
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[..., Any]
    shared: bool = False
    cost: Callable[[Any], int] | None = None

    @property
    def encoder(self) -> Encoder:
        return Encoder(self.flavor, self.name, self.encode, self.shared, self.cost)

    @property
    def decoder(self) -> Decoder:
        return Decoder(self.decode, self.shared, self.cost)


def damaged(name: str) -> UnpackError:
    return UnpackError(f"the frame is damaged: it holds a {name} that no writer would produce")


def parts(state: Any, name: str, *kinds: type | None) -> tuple[Any, ...]:
    """`state`, if it is a tuple of exactly these types. `None` stands for any type."""
    if type(state) is not tuple or len(state) != len(kinds):
        raise damaged(name)
    for part, kind in zip(state, kinds, strict=True):
        if kind is not None and type(part) is not kind:
            raise damaged(name)
    return state


def cost_per_character(size: int) -> Callable[[Any], int]:
    """For a type that copies its text: a frame can name one long string many times over."""
    return lambda text: size * len(text) if type(text) is str else 0


_brief = reprlib.Repr()
_brief.maxstring = 200


def quote(name: object) -> str:
    """A name from a frame, safe to put in a message whatever it turns out to be."""
    return _brief.repr(name) if type(name) is str else f"<{type(name).__name__}>"


def describe_class(cls: type) -> str:
    module = cls.__module__
    return cls.__qualname__ if module == "builtins" else f"{module}.{cls.__qualname__}"
