"""Frames that give a built-in type any state at all."""

import treepack
from treepack import _native, registry
from treepack._types.kind import value_kind


def with_state(name, state):
    class Crafted:
        pass

    kind = value_kind(name, lambda _: state, print, feature="more types")
    registry._by_class[Crafted] = registry._Registration(Crafted, kind, False, False)
    try:
        return treepack.pack(Crafted())
    finally:
        del registry._by_class[Crafted]
        _native.forget_kinds()


def state_of(value):
    """The name and the state that `value` is stored with."""
    kind, _ = registry._kind_of_class(type(value))
    [state] = kind.split([value])
    return kind.name, state
