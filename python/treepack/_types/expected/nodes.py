"""The parts of a compiled type. `src/decode/expected.rs` reads their attributes."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from treepack._types.expected.arrays import ArrayRule
from treepack._types.kind import Kind
from treepack.errors import UnpackError

Check = Callable[[Any], Any]

# The classes that a frame stores without a name, in the order of the native `Sort`.
SCALARS: tuple[type, ...] = type(None), bool, int, float, str, bytes, bytearray
SORTS: tuple[type, ...] = *SCALARS, list, tuple, set, frozenset, dict
# The nodes that every type starts with.
SKIPPED, ANY = 0, 1


@dataclass(eq=False)
class Member:
    """One alternative of a union. Nodes are given by their indices."""

    cls: type
    label: str
    # A sequence's items, a dict's keys and values, a record's fields, or a named type's state.
    children: list[int] = field(default_factory=list)
    is_fixed: bool = False
    # Called with each built value. It raises, or returns the value to use.
    check: Check | None = None
    # The names under which a frame may store the class, and its name without its module.
    names: list[str] = field(default_factory=list)
    short_name: str | None = None
    # What builds an enum or a record. A record without one is built as a dict.
    kind: Kind | None = None
    # For a record: the names of its fields, and the node that has no other member.
    fields: list[str] | None = None
    is_required: list[bool] = field(default_factory=list)
    node: int = SKIPPED
    # The index of each field, by its name and by its aliases.
    index_by_name: dict[str, int] = field(default_factory=dict)
    # The key under which a dict may name the class, and the node that its value must fit.
    tag: tuple[str, int] | None = None


@dataclass(eq=False)
class Node:
    """What one place in the tree may hold. Members are given by their indices."""

    label: str
    by_sort: list[int | None] = field(default_factory=lambda: [None] * len(SORTS))
    records: list[int] = field(default_factory=list)
    needs_record_name: bool = False
    enums: list[int] = field(default_factory=list)
    built_ins: list[int] = field(default_factory=list)
    arrays: list[ArrayRule] = field(default_factory=list)
    # A bit for each of `SORTS` that fits as it is. A container need only fit if it is empty.
    plain: int = 0
    # Whether a shared value is charged for at every reference, since a check visits each.
    revisits: bool = False


class Choices(dict[Any, Any]):
    """The values of a `Literal` that are of one class. Its `__getitem__` is a fast check."""

    def __init__(self, values: Sequence[Any], label: str) -> None:
        super().__init__(zip(values, values, strict=True))
        self._label = label

    def __missing__(self, value: Any) -> Any:
        # Printing a huge int would be slow, or fail.
        is_huge = type(value) is int and value.bit_length() > 128
        found = "a larger int" if is_huge else reprlib.repr(value)
        raise UnpackError(f"expected {self._label}, found {found}")


def both(first: Check | None, second: Check | None) -> Check | None:
    if first is None or second is None:
        return first or second
    return lambda value: second(first(value))


def either(first: Check | None, second: Check | None) -> Check | None:
    """The check of a union of two members that are stored alike."""
    if first is None or second is None:
        return None

    def check(value: Any) -> Any:
        try:
            return first(value)
        except UnpackError:
            return second(value)

    return check
