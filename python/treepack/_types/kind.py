"""What the native module calls to take a column of objects apart, and to put it together again.

docs/format.md gives each kind's states. They come from the frame, so `join` checks their types and
shapes before it builds anything.
"""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterable
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

from treepack._native import FEATURES, FLAVORS, Native
from treepack.errors import UnpackError

# The flavors of docs/format.md.
VALUE = FLAVORS["Value"]
CONTAINER = FLAVORS["Container"]
REGISTERED = FLAVORS["Registered"]
DATACLASS = FLAVORS["Dataclass"]
NAMED_TUPLE = FLAVORS["NamedTuple"]
ENUM = FLAVORS["Enum"]
# These three are never stored. With them, `split` returns something other than states.
ARRAY = FLAVORS["Arrays"]  # A description of each array's memory.
REPLACE = FLAVORS["Replacements"]  # An object to pack in place of each one.
PIECES = FLAVORS["Pieces"]  # Arrays of bytes, which are stored end to end as one array.
USE_HOOKS = "register the class with encode and decode hooks"

Hook = Callable[..., Any]


class Kind(NamedTuple):
    """Each function takes lists, once for a column, and returns one result for each row.

    If it returns an iterator that raises at a row, the error has the path of that row.
    """

    flavor: int
    name: str
    # Objects to their states, which are any trees.
    split: Callable[[list[Any]], Iterable[Any]]
    # States, and extras if it has them, to objects.
    join: Callable[..., Iterable[Any]] = list
    # Whether an object that is in the tree twice is stored once.
    shared: bool = False
    # From what `join` takes, the bytes that it needs besides. Writer and reader both count them,
    # so raising a cost could lock out frames that are already stored.
    costs: Callable[..., Iterable[int]] | None = None
    # For a container, whose state is its content: objects to the rest of them.
    extras: Callable[[list[Any]], Iterable[Any]] | None = None
    # For a kind that is written in Rust: its implementation. See `native_kind`.
    native: Native | None = None
    # For a native kind whose state is one value: whether equal objects in a column are stored once.
    repeats: bool = False
    # What a frame that holds one requires of its reader.
    feature: int = 0
    # Whether an object is equal only to itself, so that a copy could not take its place.
    has_identity: bool = False

    @staticmethod
    def per_object(
        flavor: int,
        name: str,
        encode: Hook,
        decode: Hook,
        shared: bool = False,
        cost: Hook | None = None,
        extra: Hook | None = None,
    ) -> Kind:
        """From functions that take one row."""
        costs, extras = (hook and partial(map, hook) for hook in (cost, extra))
        split, join = partial(map, encode), partial(map, decode)
        return Kind(flavor, name, split, join, shared, costs, extras)


class ReadOptions(NamedTuple):
    """The options of a read that decide which kind a stored name stands for."""

    trusted: bool
    allow_pickle: bool
    context: Any
    # Whether only the parts that the caller touches are built, as by `view` and `share`.
    is_lazy: bool
    is_view: bool


def value_kind(
    name: str,
    encode: Hook,
    decode: Hook,
    *,
    feature: str | None = None,
    shared: bool = False,
    cost: Hook | None = None,
) -> Kind:
    """The kind of a built-in type that a view returns whole, from functions of one object.

    `encode(obj)` returns a state, and `decode(state)` rebuilds the object. `feature` is the name,
    in docs/format.md, of the feature bit that a reader must know. Every new type needs one.
    """
    kind = Kind.per_object(VALUE, name, encode, decode, shared, cost)
    return kind._replace(feature=_feature_bit(feature))


def container_kind(
    name: str,
    encode: Hook,
    decode: Hook,
    *,
    extra: Hook,
    feature: str | None = None,
    shared: bool = False,
    cost: Hook | None = None,
) -> Kind:
    """The kind of a built-in type whose content a view can read without building the object.

    `encode(obj)` returns the content, `extra(obj)` returns the rest of the object's state, and
    `decode(content, extra)` rebuilds the object. The other arguments are as in `value_kind`.
    """
    kind = Kind.per_object(CONTAINER, name, encode, decode, shared, cost, extra)
    return kind._replace(feature=_feature_bit(feature))


def adapter_kind(name: str, encode: Hook, decode: Hook, *, shared: bool = False) -> Kind:
    """The kind of a library's type that is stored just as `register` would store it.

    A reader that lacks it asks for a `register` call, so it needs no feature bit.
    """
    return Kind.per_object(REGISTERED, name, encode, decode, shared)


def with_join_argument(kind: Kind, argument: Any) -> Kind:
    """A variant of `kind` whose `decode` gets `argument` after each state."""
    return kind._replace(join=lambda states: kind.join(states, repeat(argument)))


def native_kind(flavor: int, name: str, native: Native) -> Kind:
    """A kind that is written in Rust, in src/types.

    The encoder and the decoder use `native` directly, so it has no `join` or `costs` of its own.
    Its `split` is for callers that need a state as a Python object.
    """
    return Kind(flavor, name, partial(map, native.state_of), native=native)


def _feature_bit(name: str | None) -> int:
    if name is None:
        return 0
    if name not in FEATURES:
        raise ValueError(f"the format has no feature named {name!r}")
    return FEATURES[name]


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


def default_name(cls: type) -> str:
    # A spawned process imports the main script under another name.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}:{cls.__qualname__}"


def describe_class(cls: type) -> str:
    module = cls.__module__
    return cls.__qualname__ if module == "builtins" else f"{module}.{cls.__qualname__}"
