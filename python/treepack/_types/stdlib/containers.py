"""The containers of `collections`, and `SimpleNamespace`."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from treepack._types.kind import (
    Kind,
    container_kind,
    damaged,
)
from treepack.errors import PackError

# In bytes. Even an empty deque allocates a block of 64 pointers.
_DEQUE_BLOCK = 512
# The default factories that a `defaultdict` may have, by name. Calling any of them is harmless.
_FACTORIES = {
    factory.__name__: factory
    for group in (
        (object, bool, int, float, complex, str, bytes, bytearray),
        (list, tuple, dict, set, frozenset),
    )
    for factory in group
}


def _dict_with_attributes(cls: Any) -> Kind:
    """The kind of a dict class whose instances can have attributes, as a `state_dict()` does."""
    name = cls.__name__

    def encode(mapping: Any) -> Any:
        # Look the method up on the class, since the instance could have an attribute `items`.
        return dict(cls.items(mapping))

    def decode(content: Any, attributes: Any) -> Any:
        if type(content) is not dict or not (attributes is None or type(attributes) is dict):
            raise damaged(name)
        mapping = cls(content)
        if attributes:
            vars(mapping).update(attributes)
        return mapping

    return container_kind(name, encode, decode, extra=lambda mapping: vars(mapping) or None)


def _factory_name(mapping: defaultdict[Any, Any]) -> Any:
    factory = mapping.default_factory
    if factory is None:
        return None
    name = getattr(factory, "__name__", "")
    if _FACTORIES.get(name) is not factory:
        raise PackError(
            f"a defaultdict's factory must be a builtin type such as list or int, not {factory!r}: "
            "convert it with dict(...)"
        )
    return name


def _decode_defaultdict(content: Any, factory: Any) -> defaultdict[Any, Any]:
    if type(content) is dict:
        if factory is None:
            return defaultdict(None, content)
        if type(factory) is str and factory in _FACTORIES:
            return defaultdict(_FACTORIES[factory], content)
    raise damaged("defaultdict")


def _decode_deque(content: Any, maxlen: Any) -> deque[Any]:
    if type(content) is not list:
        raise damaged("deque")
    if maxlen is not None and (type(maxlen) is not int or maxlen < len(content)):
        raise damaged("deque")
    return deque(content, maxlen)


def decode_namespace(cls: type, content: Any, extra: Any) -> Any:
    if type(content) is not dict or extra is not None:
        raise damaged(cls.__name__)
    namespace = cls()
    vars(namespace).update(content)
    return namespace


KINDS: dict[type, Kind] = {
    OrderedDict: _dict_with_attributes(OrderedDict),
    Counter: _dict_with_attributes(Counter),
    defaultdict: container_kind("defaultdict", dict, _decode_defaultdict, extra=_factory_name),
    deque: container_kind(
        "deque", list, _decode_deque, cost=lambda *_: _DEQUE_BLOCK, extra=attrgetter("maxlen")
    ),
    SimpleNamespace: container_kind(
        "SimpleNamespace", vars, partial(decode_namespace, SimpleNamespace), extra=lambda _: None
    ),
}
