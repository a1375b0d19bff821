"""Frames that give a built-in type any state at all."""

import contextlib

import treepack
from treepack import _native
from treepack._types import packing, registry
from treepack._types.kind import value_kind


@contextlib.contextmanager
def class_of_kind(kind):
    """A new class whose instances pack with `kind`, whatever its flavor and name."""

    class Crafted:
        pass

    registry.by_class[Crafted] = registry.Registration(Crafted, kind)
    try:
        yield Crafted
    finally:
        del registry.by_class[Crafted]
        _native.forget_kinds()


def with_state(name, state):
    with class_of_kind(value_kind(name, lambda _: state, print, feature="more types")) as cls:
        return treepack.pack(cls())


def state_of(value):
    """The name and the state that `value` is stored with."""
    kind, _ = packing.kind_of_class(type(value))
    [state] = kind.split([value])
    return kind.name, state
