"""`Kind`, which converts the objects of one type to simpler trees and back, and helpers for kinds.

The tree that an object is stored as is its *state*. docs/format.md gives the state of each built-in
type. When unpacking, a state comes from the frame and is untrusted, so a kind checks the types and
shapes in it before it builds anything.
"""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterable
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

from treepack._native import FEATURES, FLAVORS, Exchange, Native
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
# The advice at the end of a message that refuses a record or an enum.
USE_HOOKS = "register the class with encode and decode hooks"

Hook = Callable[..., Any]


class Kind(NamedTuple):
    """How one type is stored. The native module reads the fields in this order.

    The codec works on a *column* at a time: the objects at like places in a tree, such as one field
    of many records. So each function takes a list, and returns one result for each item of it. If
    it returns an iterator that raises midway, the error gets the path of the item that failed.
    """

    # Which sort of type this is: one of the constants above.
    flavor: int
    # The name that frames store.
    name: str
    # Converts objects to their states.
    split: Callable[[list[Any]], Iterable[Any]]
    # Converts states to objects. For a container, it gets a second list with the extras.
    join: Callable[..., Iterable[Any]] = list
    # Whether an object that appears twice in a tree is stored once, and comes back as one object.
    shared: bool = False
    # Takes what `join` takes, and returns how many bytes `join` will allocate for each object. They
    # count against `max_size`, so raising a cost could make frames that are already stored fail.
    costs: Callable[..., Iterable[int]] | None = None
    # A container's state is only its content. This returns the rest of each object, its *extra*,
    # such as the `maxlen` of a deque.
    extras: Callable[[list[Any]], Iterable[Any]] | None = None
    # For a kind that is written in Rust: its implementation. See `native_kind`.
    native: Native | None = None
    # Whether equal objects in a column are stored once, as the time zones of many datetimes are.
    # Only for a native kind whose state is one value.
    repeats: bool = False
    # The feature bit that a frame sets if it holds this type, or 0.
    feature: int = 0
    # Whether an object is equal only to itself, so that a copy could not take its place.
    has_identity: bool = False
    # For an array library such as torch: lets Rust read the address, shape and dtype of ordinary
    # host arrays without calling `split`.
    exchange: Exchange | None = None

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
        """Make a kind from functions that each take one object or one state."""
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


def scalar_kind(
    name: str,
    encode: Hook,
    decode: Hook,
    state_class: type,
    *,
    cost: int = 0,
    invalid: type[Exception] | None = None,
) -> Kind:
    """Like `value_kind`, for a small immutable value. It can be stored in a row, which is faster.

    Every state is exactly a `state_class`. If that is `str`, `cost` is charged for each character.
    A frame is damaged if `decode` raises `invalid`.
    """
    native = Native.from_functions(
        name, encode, decode, state_class, invalid=invalid, cost_per_character=cost
    )
    return native_kind(VALUE, name, native)


def _feature_bit(name: str | None) -> int:
    if name is None:
        return 0
    if name not in FEATURES:
        raise ValueError(f"the format has no feature named {name!r}")
    return FEATURES[name]


def damaged(name: str) -> UnpackError:
    """The error for an invalid state of the type `name`."""
    return UnpackError(f"the frame is damaged: it holds a {name} that no writer would produce")


def checked_tuple(state: Any, name: str, *classes: type | None) -> tuple[Any, ...]:
    """Return `state` if it is a tuple with items of exactly these classes, where None is any class.

    Otherwise raise `damaged(name)`.
    """
    if type(state) is not tuple or len(state) != len(classes):
        raise damaged(name)
    for item, cls in zip(state, classes, strict=True):
        if cls is not None and type(item) is not cls:
            raise damaged(name)
    return state


def cost_per_character(size: int) -> Callable[[Any], int]:
    """The `cost` of a type whose state is a string, and that allocates `size` bytes a character.

    A small frame can refer to one long string many times, and each object would copy it.
    """
    return lambda text: size * len(text) if type(text) is str else 0


_brief = reprlib.Repr()
_brief.maxstring = 200


def quote(name: object) -> str:
    """Quote a name from a frame for a message. It may be huge, or not be a string at all."""
    return _brief.repr(name) if type(name) is str else f"<{type(name).__name__}>"


def default_name(cls: type) -> str:
    """The name under which frames store a class, unless `register` was given another."""
    # A spawned process imports the main script under another name.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}:{cls.__qualname__}"


def describe_class(cls: type) -> str:
    module = cls.__module__
    return cls.__qualname__ if module == "builtins" else f"{module}.{cls.__qualname__}"
